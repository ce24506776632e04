"""Weighted sums of the commonest densities as vector arithmetic, which is faster than a loop over the rows.

The part that is the same in every row comes from Stan's own density at a fixed point. That also keeps Stan's
rejection of an invalid scale or shape.
"""

from collections.abc import Callable, Sequence
from typing import Any

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr
from bbstan.frontend.rewriting import build_expression, build_statements, to_expression
from bbstan.frontend.types import MATRIX, REAL, VECTOR, Type
from bbstan.transforms.weighting.emitter import Emitter, to_vector


class _WeightedSum:
    """Emits the weighted sum of one density. An `add_<family>` method returns False if it does not apply."""

    def __init__(self, emitter: Emitter, family: str, suffix: str, weights: Expr) -> None:
        self.emitter, self.family, self.suffix, self.weights = emitter, family, suffix, weights
        self.drops_constants = suffix == "lupmf" and not emitter.keeps_constants

    def _add_term(self, template: str, /, **bindings: Any) -> None:
        self.emitter.add_term(template, w=self.weights, density=f"{self.family}_{self.suffix}", **bindings)

    def _add_log_scale(self, scale: Expr, *arguments: Expr | int) -> None:
        """Add the density at its centre, which is that of unit scale divided by `scale`."""
        if scale.type.is_scalar:
            self._add_term("sum($w) * $density($arguments, $scale)", arguments=arguments, scale=scale)
            return
        self._add_term("sum($w) * $density($arguments, 1)", arguments=arguments)
        # Stan validates the smallest scale. The appended 1 allows for no rows.
        self._add_term(
            "0 * $density($arguments, min(append_row($scale, 1)))",
            arguments=arguments,
            scale=to_vector(scale),
        )
        self._add_term("-dot_product($w, log($scale))", scale=to_vector(scale))

    def _add_gaussian_kernel(self, y: Expr, mu: Expr, sigma: Expr) -> None:
        if sigma.type.is_scalar:
            template = "-0.5 / square($sigma) * dot_product($w, square($y - $mu))"
        else:
            template = "-0.5 * dot_product($w, square(($y - $mu) ./ $sigma))"
        self._add_term(template, y=y, mu=to_vector(mu), sigma=to_vector(sigma))

    def add_normal(self, y: Expr, mu: Expr, sigma: Expr) -> bool:
        self._add_log_scale(sigma, 0, 0)
        self._add_gaussian_kernel(to_vector(y), mu, sigma)
        return True

    def add_lognormal(self, y: Expr, mu: Expr, sigma: Expr) -> bool:
        log_y = ast.Call("log", (to_vector(y),))
        self._add_log_scale(sigma, 1, 0)
        self._add_term("-dot_product($w, $log_y)", log_y=log_y)
        self._add_gaussian_kernel(log_y, mu, sigma)
        return True

    def add_student_t(self, y: Expr, nu: Expr, mu: Expr, sigma: Expr) -> bool:
        if not nu.type.is_scalar:
            return False
        self._add_log_scale(sigma, 0, nu, 0)
        if sigma.type.is_scalar:
            template = (
                "-0.5 * ($nu + 1) * dot_product($w, log1p(square($y - $mu) * (1 / (square($sigma) * $nu))))"
            )
        else:
            template = "-0.5 * ($nu + 1) * dot_product($w, log1p(square(($y - $mu) ./ $sigma) / $nu))"
        self._add_term(template, y=to_vector(y), nu=nu, mu=to_vector(mu), sigma=to_vector(sigma))
        return True

    def add_cauchy(self, y: Expr, mu: Expr, sigma: Expr) -> bool:
        self._add_log_scale(sigma, 0, 0)
        if sigma.type.is_scalar:
            template = "-dot_product($w, log1p(square($y - $mu) * (1 / square($sigma))))"
        else:
            template = "-dot_product($w, log1p(square(($y - $mu) ./ $sigma)))"
        self._add_term(template, y=to_vector(y), mu=to_vector(mu), sigma=to_vector(sigma))
        return True

    def add_gamma(self, y: Expr, shape: Expr, rate: Expr) -> bool:
        if not (shape.type.is_scalar and rate.type.is_scalar):
            return False
        # Expanding about the mean keeps the terms small.
        mean = self.emitter.declare_local(
            REAL, (), build_expression("1.0 * $shape / $rate", shape=shape, rate=rate)
        )
        self._add_term("sum($w) * gamma_lpdf($mean | $shape, $rate)", mean=mean, shape=shape, rate=rate)
        self._add_term(
            "($shape - 1) * dot_product($w, log($y) - log($mean))", y=to_vector(y), mean=mean, shape=shape
        )
        self._add_term("-$rate * dot_product($w, $y - $mean)", y=to_vector(y), mean=mean, rate=rate)
        return True

    def add_beta(self, y: Expr, alpha: Expr, beta: Expr) -> bool:
        # A literal shape may be 1, which allows an outcome of 0 or 1, whose log is infinite.
        if not all(shape.type.is_scalar and isinstance(shape, ast.Name) for shape in (alpha, beta)):
            return False
        self._add_term("sum($w) * beta_lpdf(0.5 | $alpha, $beta)", alpha=alpha, beta=beta)
        self._add_term("($alpha - 1) * dot_product($w, log(2 * $y))", y=to_vector(y), alpha=alpha)
        self._add_term("($beta - 1) * dot_product($w, log(2 * (1 - $y)))", y=to_vector(y), beta=beta)
        return True

    def add_poisson_log(self, y: Expr, log_rate: Expr) -> bool:
        if log_rate.type.is_scalar:
            return False
        if self.drops_constants:
            template = "dot_product($w, $y .* $eta - exp($eta))"
        else:
            template = "dot_product($w, $y .* $eta - exp($eta) - lgamma($y + 1))"
        self._add_term(template, y=to_vector(y), eta=to_vector(log_rate))
        return True

    def _add_logistic_kernel(self, template: str, y: Expr, log_odds: Expr, **bindings: Expr) -> bool:
        if log_odds.type.is_scalar:
            return False
        # inv_logit receives only non-negative numbers, so it cannot underflow.
        magnitude = self.emitter.declare_local(
            VECTOR, [ast.Call("size", (y,))], ast.Call("abs", (to_vector(log_odds),))
        )
        self._add_term(template, y=to_vector(y), eta=to_vector(log_odds), magnitude=magnitude, **bindings)
        return True

    def add_bernoulli_logit(self, y: Expr, log_odds: Expr) -> bool:
        template = "dot_product($w, ($y - 0.5) .* $eta - 0.5 * $magnitude + log(inv_logit($magnitude)))"
        return self._add_logistic_kernel(template, y, log_odds)

    def add_binomial_logit(self, y: Expr, trials: Expr, log_odds: Expr) -> bool:
        if trials.type.is_scalar:
            trials = build_expression("rep_vector($n, size($y))", n=trials, y=y)
        kernel = "($y - 0.5 * $n) .* $eta + $n .* (log(inv_logit($magnitude)) - 0.5 * $magnitude)"
        constant = (
            "" if self.drops_constants else " + (lgamma($n + 1) - lgamma($y + 1) - lgamma($n - $y + 1))"
        )
        return self._add_logistic_kernel(
            f"dot_product($w, {kernel}{constant})", y, log_odds, n=to_vector(trials)
        )

    def add_categorical(self, y: Expr, theta: Expr) -> bool:
        if theta.type != VECTOR:
            return False
        if self.family == "categorical":
            self._add_term("0 * $density($y, $theta)", y=y, theta=theta)  # Stan validates the simplex.
            self._add_term("dot_product($w, log($theta[$y]))", y=y, theta=theta)
        else:
            self._add_term("dot_product($w, log_softmax($theta)[$y])", y=y, theta=theta)
        return True

    def add_multi_normal(self, y: Expr, mu: Expr, scale: Expr) -> bool:
        if y.type != Type("vector", 1) or mu.type.base != "vector" or scale.type != MATRIX:
            return False
        emitter, index = self.emitter, self.emitter.index
        dimension = ast.Call("rows", (scale,))
        factor = scale if self.family.endswith("cholesky") else ast.Call("cholesky_decompose", (scale,))
        cholesky = emitter.declare_local(MATRIX, [dimension, dimension], factor)
        self._add_term(
            "sum($w) * $density(rep_vector(0, $k), rep_vector(0, $k), $scale)", k=dimension, scale=scale
        )
        whitened = emitter.declare_local(Type("vector", 1), [dimension, ast.Call("size", (y,))], None)
        forward_substitution = build_statements(
            """$z[$i] = to_vector($y[:, $i]) - $mean;
            for ($j in 1:$i - 1) $z[$i] -= $L[$i, $j] * $z[$j];
            $z[$i] = $z[$i] / $L[$i, $i];""",
            z=whitened,
            y=y,
            mean=build_expression(
                "to_vector($mu[:, $i])" if mu.type.array_rank else "$mu[$i]", mu=mu, i=index
            ),
            L=cholesky,
            i=index,
            j=to_expression(f"{emitter.prefix}j"),
        )
        kernel = build_expression(
            "-0.5 * dot_product($w, square($z[$i]))", w=self.weights, z=whitened, i=index
        )
        emitter.add_loop(dimension, *forward_substitution, emitter.create_increment(kernel))
        return True


# Keyed by the family and the number of arguments.
_CLOSED_FORMS: dict[tuple[str, int], Callable[..., bool]] = {
    ("normal", 3): _WeightedSum.add_normal,
    ("lognormal", 3): _WeightedSum.add_lognormal,
    ("student_t", 4): _WeightedSum.add_student_t,
    ("cauchy", 3): _WeightedSum.add_cauchy,
    ("gamma", 3): _WeightedSum.add_gamma,
    ("beta", 3): _WeightedSum.add_beta,
    ("bernoulli_logit", 2): _WeightedSum.add_bernoulli_logit,
    ("binomial_logit", 3): _WeightedSum.add_binomial_logit,
    ("poisson_log", 2): _WeightedSum.add_poisson_log,
    ("categorical", 2): _WeightedSum.add_categorical,
    ("categorical_logit", 2): _WeightedSum.add_categorical,
    ("multi_normal", 3): _WeightedSum.add_multi_normal,
    ("multi_normal_cholesky", 3): _WeightedSum.add_multi_normal,
}


def try_add_closed_form(
    emitter: Emitter, family: str, suffix: str, arguments: Sequence[Expr], weights: Expr
) -> bool:
    """Add a weighted density, and return True, if it has a closed form for arguments of these types."""
    add_density = _CLOSED_FORMS.get((family, len(arguments)))
    if not add_density or not arguments[0].type.rank:
        return False
    return add_density(_WeightedSum(emitter, family, suffix, weights), *arguments)
