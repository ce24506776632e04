data {
  int<lower=1> D;
  real<lower=0, upper=1> first_mass;
  vector[2] location;
  vector<lower=0>[2] spread;
}
parameters {
  vector[D] x;
}
model {
  target += log_mix(first_mass, gumbel_lpdf(x | location[1], spread[1]),
                    gumbel_lpdf(x | location[2], spread[2]));
}
