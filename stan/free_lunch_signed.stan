// The posterior of free_lunch.stan with the signed theta as its parameter, so that it has two modes.
data {
  int<lower=0> N;
  array[N] real x;
  real<lower=0> x_sd;
  real<lower=0, upper=1> prob;
  real<lower=0> tau_prior_shape;
  real<lower=0> tau_prior_rate;
}
parameters {
  real theta;
}
model {
  real tau = square(theta);
  tau ~ gamma(tau_prior_shape, tau_prior_rate);
  target += log(abs(theta));  // the Jacobian of tau = theta^2, up to a constant
  target += theta > 0 ? log(prob) : log1m(prob);
  x ~ normal(tau, x_sd);
}
