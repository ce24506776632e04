real total(real x) { return x; }
real total(vector x) { real s = 0; for (i in 1:rows(x)) s += x[i] / (i + 1.0); return s; }
real total(row_vector x) { return 2 * total(x'); }
real total(matrix x) { real s = 0; for (i in 1:rows(x)) for (j in 1:cols(x)) s += x[i, j] / (i + 2.0 * j); return s; }
real total(array[] real x) { real s = 0; for (i in 1:size(x)) s += x[i] / (i + 2.0); return s; }

matrix spd(matrix x) { return add_diag(crossprod(x), 1); }

matrix chol(matrix x) { return cholesky_decompose(spd(x)); }

matrix corr(matrix x) { return quad_form_diag(spd(x), inv_sqrt(diagonal(spd(x)))); }

real own_lpdf(real y, real rate) { return exponential_lupdf(y | rate); }
real own_lcdf(real y, real rate) { return log1m_exp(-rate * y); }
real own_lccdf(real y, real rate) { return -rate * y; }

real hurdle_lpmf(int y, real rate, real zero) {
  if (y == 0) return bernoulli_lpmf(1 | zero);
  return bernoulli_lpmf(0 | zero) + poisson_lpmf(y | rate) - log1m_exp(-rate);
}

real huber(real x, real bend) {
  if (abs(x) < bend) return square(x) / 2;
  return bend * (abs(x) - bend / 2);
}

real first_above(vector x, real level) {
  for (i in 1:rows(x)) if (x[i] > level) return i * x[i];
  return 0;
}

real power_of(real x, int n) { return n == 0 ? 1 : x * power_of(x, n - 1); }

vector doubled(vector x) { vector[rows(x)] y = x; y[1] = 2 * y[1]; return y; }

real shrink_lp(vector x, real scale) { x ~ normal(0, scale); return scale * x[1]; }

tuple(real, vector) halves(vector x) { return (x[1], x[2:]); }

real partial(array[] int y, int from, int to, vector eta) { return bernoulli_logit_lpmf(y | eta[from:to]); }

vector shard(vector shared, vector own_part, data array[] real x_r, data array[] int x_i) {
  return [dot_product(shared, own_part) * x_r[1] + x_i[1]]';
}

vector decay(real time, vector y, real rate) { return -rate * y + sin(time); }

array[] real decay_array(real time, array[] real y, array[] real rate, array[] real x_r, array[] int x_i) {
  return {-rate[1] * y[1] + sin(time)};
}

vector cubic(vector y, real level) { return y + y .* y .* y - level; }

vector cubic_array(vector y, vector level, array[] real x_r, array[] int x_i) { return y + y .* y .* y - level; }

real bell(real y, real complement, array[] real scale, array[] real x_r, array[] int x_i) {
  return exp(-square(y / scale[1]));
}
