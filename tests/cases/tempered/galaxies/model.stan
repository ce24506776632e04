data {
  int<lower=1> N;
  int<lower=1> K;
  vector[N] y; // velocities, in 1,000 km/s
}
parameters {
  simplex[K] share;
  vector[K] mu;
  vector<lower=0>[K] sigma;
}
model {
  mu ~ normal(20, 10);
  sigma ~ lognormal(0, 1);
  for (n in 1:N) {
    vector[K] terms = log(share);
    for (k in 1:K) terms[k] += normal_lpdf(y[n] | mu[k], sigma[k]);
    target += log_sum_exp(terms);
  }
}
generated quantities {
  real first_gap = mu[2] - mu[1];
  real second_gap = mu[3] - mu[2];
  real over_the_others = mu[1] - fmax(mu[2], mu[3]);
}
