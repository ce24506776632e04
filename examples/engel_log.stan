data {
  int<lower=1> N;
  vector<lower=0>[N] income;
  vector<lower=0>[N] food;
}
parameters {
  real intercept;
  real elasticity;
  real<lower=0> sigma;
}
model {
  intercept ~ normal(0, 10);
  elasticity ~ normal(0, 2);
  sigma ~ normal(0, 1);
  food ~ lognormal(intercept + elasticity * log(income / 1000), sigma);
}
