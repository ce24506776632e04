data { real bound; }
parameters {
  real<lower=-bound> low;
  real<upper=bound> high;
  vector<lower=-bound, upper=2>[2] both;
  array[2] real<lower=low, upper=low + 1> dependent;
  vector<lower=both>[2] above;
  array[2] matrix<offset=low, multiplier=exp(high)>[2, 3] scaled;
  array[2] row_vector<lower=0>[3] positive;
  array[2] simplex[3] shares;
  simplex[1] whole;
  ordered[3] cuts;
  positive_ordered[2] steps;
  unit_vector[3] direction;
  sum_to_zero_vector[4] contrasts;
  sum_to_zero_matrix[2, 3] interactions;
  array[2] cholesky_factor_corr[3] L_corr;
  cholesky_factor_cov[3, 2] L_cov;
  corr_matrix[3] Omega;
  cov_matrix[2] Sigma;
  vector[0] nothing;
  vector[2] free;
}
transformed parameters {
  real<lower=0> first = lower_bound_jacobian(free[1], 0);
  vector[2] second = upper_bound_jacobian(free, 1) + lower_upper_bound_jacobian(free, 0, 2);
  vector[2] third = ordered_jacobian(free) + positive_ordered_jacobian(free) + offset_multiplier_jacobian(free, 1, first);
  array[2] matrix[3, 2] flipped = {scaled[2]', scaled[1]'};
}
model {
  target += low * high + dot_product(both, above) + dependent[2] + scaled[2, 1, 3] + positive[1, 2] + shares[2, 1];
  target += cuts[2] + steps[2] + direction[1] + contrasts[3] + interactions[2, 1] + L_corr[2, 3, 2] + L_cov[3, 1];
  target += Omega[2, 3] + Sigma[1, 2] + first + second[2] + third[2] + flipped[1, 2, 1];
}
generated quantities {
  array[2, 3] int signs;
  for (i in 1:2) for (j in 1:3) signs[i, j] = scaled[1, i, j] > low;
  array[2] row_vector[3] copies = positive;
  vector[0] empty;
}
