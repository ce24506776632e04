// Functions that stanli lacks, written with those that it has.
// Each fails on the same arguments as its original, mostly because a function that it calls does.

int bb_int_step(real x) { return x > 0; }

// See `request_integer_sums`.
int bb_sum_integers(array[] int x) {
  int total = 0;
  for (i in 1:size(x)) total += x[i];
  return total;
}

real bb_norm1(vector x) { return sum(abs(x)); }
real bb_norm1(row_vector x) { return sum(abs(x)); }
real bb_norm1(array[] real x) { return sum(abs(x)); }

real bb_norm2(vector x) { return sqrt(dot_self(x)); }
real bb_norm2(row_vector x) { return sqrt(dot_self(x)); }
real bb_norm2(array[] real x) { return bb_norm2(to_vector(x)); }

real bb_distance(vector x, vector y) { return sqrt(squared_distance(x, y)); }
real bb_distance(row_vector x, row_vector y) { return sqrt(squared_distance(x, y)); }

// Linear interpolation between order statistics, as a sum so that no index depends on p.
real bb_quantile(vector x, real p) {
  int last = rows(x) - 1;
  if (!(p >= 0 && p <= 1)) reject("quantile: p is ", p, ", but must be in [0, 1]");
  return dot_product(sort_asc(x), fmax(1 - abs(linspaced_vector(last + 1, 0, last) - p * last), 0));
}
array[] real bb_quantile(vector x, array[] real p) {
  array[size(p)] real quantiles;
  for (i in 1:size(p)) quantiles[i] = bb_quantile(x, p[i]);
  return quantiles;
}
real bb_quantile(row_vector x, real p) { return bb_quantile(x', p); }
real bb_quantile(array[] real x, real p) { return bb_quantile(to_vector(x), p); }
array[] real bb_quantile(row_vector x, array[] real p) { return bb_quantile(x', p); }
array[] real bb_quantile(array[] real x, array[] real p) { return bb_quantile(to_vector(x), p); }

real bb_positive(real x) {
  if (!(x > 0) || is_inf(x)) reject("a parameter of a distribution is ", x, ", but must be positive and finite");
  return x;
}

real bb_beta_proportion_rng(real mu, real kappa) {
  return beta_rng(mu * bb_positive(kappa), (1 - mu) * kappa);
}

real bb_exp_mod_normal_rng(real mu, real sigma, real lambda) {
  return normal_rng(mu, sigma) + exponential_rng(lambda);
}

real bb_frechet_rng(real alpha, real sigma) {
  return inv(weibull_rng(alpha, inv(sigma)));
}

real bb_inv_chi_square_rng(real nu) {
  return inv(chi_square_rng(nu));
}

real bb_loglogistic_rng(real alpha, real beta) {
  return exp(logistic_rng(log(alpha), inv(beta)));
}

real bb_pareto_rng(real y_min, real alpha) {
  return bb_positive(y_min) * exp(exponential_rng(alpha));
}

real bb_pareto_type_2_rng(real mu, real lambda, real alpha) {
  return mu + bb_positive(lambda) * expm1(exponential_rng(alpha));
}

real bb_rayleigh_rng(real sigma) {
  return weibull_rng(2, sqrt2() * sigma);
}

real bb_scaled_inv_chi_square_rng(real nu, real s) {
  return nu * square(bb_positive(s)) / chi_square_rng(nu);
}

real bb_skew_normal_rng(real xi, real omega, real alpha) {
  real shift = omega * alpha * abs(normal_rng(0, 1)) / sqrt(1 + square(alpha));
  return normal_rng(xi + shift, omega / sqrt(1 + square(alpha)));
}

int bb_neg_binomial_rng(real alpha, real beta) {
  return neg_binomial_2_rng(alpha / beta, alpha);
}

int bb_discrete_range_rng(int low, int high) {
  return low - 1 + categorical_rng(rep_vector(1.0 / (high - low + 1), high - low + 1));
}

// The category is one more than the number of cut points below a latent draw.
int bb_category(real latent, vector cuts) {
  int category = 1;
  for (k in 2:rows(cuts)) {
    if (!(cuts[k] > cuts[k - 1])) reject("the cut points are not in increasing order");
  }
  for (k in 1:rows(cuts)) category += latent > cuts[k];
  return category;
}

int bb_ordered_logistic_rng(real eta, vector cuts) {
  real latent = logistic_rng(eta, 1);
  return bb_category(latent, cuts);
}

int bb_ordered_probit_rng(real eta, vector cuts) {
  real latent = normal_rng(eta, 1);
  return bb_category(latent, cuts);
}

array[] int bb_bernoulli_logit_glm_rng(matrix x, vector alpha, vector beta) {
  return bernoulli_logit_rng(alpha + x * beta);
}

// Each count is binomial given those before it.
array[] int bb_multinomial_rng(vector theta, int total) {
  int K = rows(theta);
  array[K] int counts;
  int left = total;
  if (!(abs(sum(theta) - 1) <= 1e-8)) reject("multinomial_rng: the probabilities do not sum to 1");
  for (k in 1:K) {
    real remaining = sum(theta[k:K]);
    counts[k] = binomial_rng(left, remaining == 0 ? 0 : theta[k] / remaining);
    left -= counts[k];
  }
  return counts;
}

array[] int bb_multinomial_logit_rng(vector gamma, int total) {
  return bb_multinomial_rng(softmax(gamma), total);
}

array[] int bb_dirichlet_multinomial_rng(vector alpha, int total) {
  vector[rows(alpha)] theta = dirichlet_rng(alpha);
  return bb_multinomial_rng(theta, total);
}

vector bb_multi_student_t_rng(real nu, vector mu, matrix Sigma) {
  vector[rows(mu)] noise = multi_normal_rng(rep_vector(0, rows(mu)), Sigma);
  return mu + noise * sqrt(nu / chi_square_rng(nu));
}

vector bb_multi_student_t_cholesky_rng(real nu, vector mu, matrix L) {
  return bb_multi_student_t_rng(nu, mu, multiply_lower_tri_self_transpose(L));
}

// The vine method of Lewandowski, Kurowicka and Joe (2009): the partial correlations are independent betas.
matrix bb_lkj_corr_cholesky_rng(int K, real eta) {
  matrix[K, K] L = rep_matrix(0, K, K);
  for (i in 1:K) {
    real unexplained = 1;
    for (j in 1:(i - 1)) {
      real shape = bb_positive(eta) + (K - 1 - j) / 2.0;
      real partial = 2 * beta_rng(shape, shape) - 1;
      L[i, j] = partial * sqrt(unexplained);
      unexplained *= 1 - square(partial);
    }
    L[i, i] = sqrt(unexplained);
  }
  return L;
}

matrix bb_lkj_corr_rng(int K, real eta) {
  return multiply_lower_tri_self_transpose(bb_lkj_corr_cholesky_rng(K, eta));
}
