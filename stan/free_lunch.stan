// The model of Giordano's "The Bayesian Bootstrap Is Not a Free Lunch".
// The data say nothing about the sign z, so it is drawn from its prior.
data {
  int<lower=0> N;
  array[N] real x;
  real<lower=0> x_sd;
  real<lower=0, upper=1> prob;
  real<lower=0> tau_prior_shape;
  real<lower=0> tau_prior_rate;
}
parameters {
  real<lower=0> tau;
}
model {
  tau ~ gamma(tau_prior_shape, tau_prior_rate);
  x ~ normal(tau, x_sd);
}
generated quantities {
  int z = bernoulli_rng(prob) ? 1 : -1;
  real theta = z * sqrt(tau);
}
