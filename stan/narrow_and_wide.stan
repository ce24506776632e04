// Two modes that fit the data equally well. The positive one is higher, and ten times narrower.
data {
  int<lower=1> N;
  vector[N] x;
}
parameters {
  real theta;
}
model {
  theta ~ normal(0, 2);
  x ~ normal(theta > 0 ? 10 * theta : -theta, 1);
}
