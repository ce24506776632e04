// The model of AdvancedVI.jl's tutorial on constrained posteriors, with the bijector wrapped around it.
// The declaration of sigma is the bijector: Stan works on log sigma, and adds the log Jacobian.
data {
  int<lower=0> N;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> sigma;
}
model {
  sigma ~ lognormal(0, 3);
  mu ~ normal(0, sigma);
  y ~ normal(mu, sigma);
}
