// free_lunch.stan with a weight for each observation: Dirichlet weights, or the counts of a resample.
data {
  int<lower=0> N;
  vector[N] x;
  real<lower=0> x_sd;
  real<lower=0, upper=1> prob;
  real<lower=0> tau_prior_shape;
  real<lower=0> tau_prior_rate;
  vector<lower=0>[N] w;
}
parameters {
  real<lower=0> tau;
}
model {
  tau ~ gamma(tau_prior_shape, tau_prior_rate);
  // The weighted normal log likelihood, without the constants that `~` drops.
  target += -0.5 * dot_product(w, square((x - tau) / x_sd));
}
