import numpy as np
import pytest
from scipy import stats

import bbstan
from bbstan.frontend import Source, evaluate_declared_shape, parse, read_source, upgrade_source

OLD = """
functions {
  real half_log(real y, real s) { return normal_log(y, 0, s) + log(2); }
  real count_log(int n, real rate) { return poisson_log(n, rate); }
  real safe_log(real x) { return log(x); }
  real[] twice(real[] x, int[,]unused) { return x; }
}
data {
  int<lower=0> N;  # the "size
  real<lower=-5, upper=5> y[N];
  int n[N, 1];
  vector[2] offset[N];
}
parameters { real<lower=0> s; }
model {
  real shift; int k;
  k <- 3;
  if (y[1]<-1) shift<-1; else shift <- 0;
  s ~ half(2);
  n[1, 1] ~ count(s);
  increment_log_prob(normal_log(twice(y, n), offset[1][2] + shift, s));
  increment_log_prob(poisson_log_log(n[2, 1], s) + normal_ccdf_log(0.5, 0, s) + normal_cdf(1, 0, s));
  lp__ <- lp__ - fabs(-k) / 2 + if_else(k > 2, 1, 2) / 2 + multiply_log(2, s) + safe_log(s);
  if (shift) increment_log_prob(binomial_coefficient_log(5, 2) + 0 * get_lp());
}
"""


def upgrade_text(text):
    return upgrade_source(Source.from_text(text)).text


def test_upgrade_preserves_log_density():
    y = [-2.0, 0.5]
    model = bbstan.Model(OLD, {"y": y, "n": [[3], [1]], "offset": [[0, 0.25], [0, 0]]})
    for s in (0.7, 1.9):
        expected = (
            stats.halfnorm.logpdf(s, scale=2)
            + stats.poisson.logpmf(3, s)
            + stats.norm.logpdf(y, 1.25, s).sum()
            + stats.poisson.logpmf(1, np.exp(s))
            + stats.norm.logsf(0.5, 0, s)
            + stats.norm.cdf(1, 0, s)
            + (-1.5 + 0.5 + 3 * np.log(s) + np.log(10))
        )
        assert model.log_density([np.log(s)], jacobian=False) == pytest.approx(expected)
    assert model.code.count("\n") == OLD.count("\n")
    assert upgrade_text(model.code) == model.code


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("real<lower=0> x[N, 2];", "array[N, 2] real<lower=0> x;"),
        ("matrix[K[1], 2] x[K[2]];", "array[K[2]] matrix[K[1], 2] x;"),
        ("x[a<-1] <- b<-1;", "x[a<-1] = b<-1;"),
        ('print("a <- b # c"); // x <- 1', 'print("a <- b # c"); // x <- 1'),
        ("y ~ poisson_log(a);", "y ~ poisson_log(a);"),
        ("x <- neg_binomial_2_log(y, /* , */ a, b);", "x = neg_binomial_2_lpmf(y | /* , */ a, b);"),
        ("x <- discrete_range_log((y), 1, 3);", "x = discrete_range_lpmf((y) | 1, 3);"),
        ("vector[2] v; if (sum(v)) x <- 1;", "vector[2] v; if (((sum(v)) != 0)) x = 1;"),
        ("int k; while (fmod(k, 2) && k) k <- 1;", "int k; while (((fmod(k, 2)) != 0) && k) k = 1;"),
        ("real a; x <- !(abs(a));", "real a; x = !(((abs(a)) != 0));"),
        (
            "int k; if (abs(k)) x <- fabs(poisson_rng(k));",
            "int k; if (abs(k)) x = abs(1.0 * (poisson_rng(k)));",
        ),
        ("real a; a <- fabs(a);", "real a; a = abs(a);"),
        ("int lower; real<lower=lower> x[lower];", "int lower_; array[lower_] real<lower=lower_> x;"),
    ],
)
def test_the_upgraded_text(old, new):
    assert upgrade_text(f"model {{ {old} }}") == f"model {{ {new} }}"


@pytest.mark.parametrize("fault", ["x <- z;", "x <- (1;"])
def test_errors_in_old_programs_have_original_line_numbers(tmp_path, fault):
    (tmp_path / "old.stan").write_text(f"data {{\n  real y[\n2];\n}}\nmodel {{ real x; # one\n  {fault}\n}}")
    with pytest.raises(bbstan.BBStanError, match=r"old\.stan, line 6"):
        bbstan.Model(tmp_path / "old.stan", {"y": [1, 2]})


def test_a_source_lists_its_files(tmp_path):
    (tmp_path / "model.stan").write_text("data {\n#include sizes.stan\n}\n# not an #include absent.stan")
    (tmp_path / "sizes.stan").write_text("int N;")
    source = upgrade_source(read_source(tmp_path / "model.stan"))
    assert source.files == ((tmp_path / "model.stan").resolve(), (tmp_path / "sizes.stan").resolve())


def test_declared_shape():
    text = "data { int K; } transformed data { int M = 2; } parameters { array[M] vector[K - 1] b; }"
    program = parse(Source.from_text(text))
    assert evaluate_declared_shape(program, "b", {"K": 1}) == (None, 0)
    assert evaluate_declared_shape(program, "c", {"K": 1}) is None
