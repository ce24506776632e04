// A mixture of normals with free labels. Equal prior means make all its labellings equally likely.
data {
  int<lower=1> K;
  int<lower=1> N;
  vector[N] y;
  vector[K] prior_mean;
  int<lower=0> N_test;
  vector[N_test] y_test;
}
parameters {
  simplex[K] share;
  vector[K] mu;
  vector<lower=0>[K] sigma;
}
model {
  share ~ dirichlet(rep_vector(1, K));
  mu ~ normal(prior_mean, 1);
  sigma ~ lognormal(0, 1);
  // Whole vectors are several times faster than log_sum_exp in a loop, and safe for data on this scale.
  vector[N] density = rep_vector(0, N);
  for (k in 1:K) {
    density += share[k] / sigma[k] * exp(square(y - mu[k]) * (-0.5 / square(sigma[k])));
  }
  target += log(density);
}
generated quantities {
  vector[N_test] predictive = rep_vector(0, N_test);
  for (k in 1:K) {
    predictive += share[k] / sigma[k] * exp(-0.5 * square((y_test - mu[k]) / sigma[k])) / sqrt(2 * pi());
  }
}
