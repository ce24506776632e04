data {
  int<lower=1> N;
  vector[N] income;
  vector[N] food;
}
parameters {
  real intercept;
  real slope;
  real<lower=0> sigma;
}
model {
  intercept ~ normal(0, 1000);
  slope ~ normal(0, 1);
  sigma ~ normal(0, 500);
  food ~ normal(intercept + slope * income, sigma);
}
