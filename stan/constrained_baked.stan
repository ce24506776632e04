// The same model with the bijector baked in: no parameter is constrained, and the log Jacobian is written out.
data {
  int<lower=0> N;
  vector[N] y;
  int<lower=0, upper=1> with_jacobian; // 0 shows what forgetting it does
}
parameters {
  real mu;
  real log_sigma;
}
transformed parameters {
  real sigma = exp(log_sigma);
}
model {
  target += lognormal_lupdf(sigma | 0, 3);
  mu ~ normal(0, sigma);
  y ~ normal(mu, sigma);
  if (with_jacobian) {
    target += log_sigma; // log |d sigma / d log_sigma|
  }
}
