data {
  int<lower=1> D;
  real<lower=0, upper=1> first_mass;
  vector[2] location;
  vector<lower=0>[2] spread;
  vector[2] skew;
}
parameters {
  vector[D] x;
}
model {
  target += log_mix(first_mass, skew_normal_lpdf(x | location[1], spread[1], skew[1]),
                    skew_normal_lpdf(x | location[2], spread[2], skew[2]));
}
