"""Add a vectorised built-in density with a weight on each of its elements."""

from collections.abc import Sequence
from functools import reduce

from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt
from bbstan.frontend.rewriting import build_expression, build_statement
from bbstan.frontend.signatures import VARIABLE_SUPPORT_FAMILIES, find_vectorized_arguments
from bbstan.frontend.types import INT, MATRIX, VECTOR
from bbstan.transforms.weighting.closed_forms import try_add_closed_form
from bbstan.transforms.weighting.emitter import Emitter, to_vector


def skip_if_zero_weight(weight: Expr, statement: Stmt) -> Stmt:
    """Guard a term that may be minus infinity, so that a row of weight 0 does not restrict the support."""
    return build_statement("if ($weight != 0) $statement;", weight=weight, statement=statement)


class PointwiseDensity:
    """One call of a density, taken apart into its elements. The constructor hoists its arguments."""

    def __init__(self, emitter: Emitter, call: ast.Call, uses_closed_forms: bool = True) -> None:
        self.emitter, self.uses_closed_forms = emitter, uses_closed_forms
        self.family, self.suffix, arguments = call.family, call.suffix, list(call.arguments)
        self.is_vectorized = find_vectorized_arguments(self.family, [argument.type for argument in arguments])
        self.count: Expr = ast.IntLiteral(1)
        """The number of elements."""
        if any(self.is_vectorized):
            first = arguments[self.is_vectorized.index(True)]
            self.count = emitter.declare_local(
                INT, (), ast.Call("rows" if first.type == MATRIX else "size", (first,))
            )
        if self.family.endswith("_glm"):
            arguments = self._expand_glm(arguments)
        self.arguments = [
            emitter.hoist_operand(argument, self.count if is_vectorized else None)
            for argument, is_vectorized in zip(arguments, self.is_vectorized, strict=True)
        ]

    def _expand_glm(self, arguments: list[Expr]) -> list[Expr]:
        """Compute the linear predictor once, since a GLM function that is called row by row is many times slower."""
        self.family = self.family.removesuffix("_glm").removesuffix("_id")
        position = 2 if self.family == "binomial_logit" else 1
        x, *rest = arguments[position:]
        design = x if x.type == MATRIX else build_expression("rep_matrix($x, $n)", x=x, n=self.count)
        if self.family == "ordered_logistic":
            predictor, rest = build_expression("$X * $beta", X=design, beta=rest[0]), rest[1:]
        elif self.family == "categorical_logit":
            template = "rep_matrix($alpha', $n) + $X * $beta"
            predictor, rest = (
                build_expression(template, alpha=rest[0], n=self.count, X=design, beta=rest[1]),
                [],
            )
        else:
            predictor = build_expression(
                "$alpha + $X * $beta", alpha=to_vector(rest[0]), X=design, beta=to_vector(rest[1])
            )
            rest = rest[2:]
        self.is_vectorized[position : len(arguments) - len(rest)] = [True]
        return [*arguments[:position], predictor, *rest]

    def _get_element(self, operand: Expr) -> Expr:
        element = ast.Index(operand, (self.emitter.index,))
        return ast.Transpose(element) if operand.type == MATRIX else element

    def _get_element_arguments(self) -> list[Expr]:
        pairs = zip(self.arguments, self.is_vectorized, strict=True)
        return [
            self._get_element(argument) if is_vectorized else argument for argument, is_vectorized in pairs
        ]

    def _get_element_weight(self, weights: Expr) -> Expr:
        return weights if weights.type.is_scalar else self._get_element(weights)

    def _create_call(self, arguments: Sequence[Expr], suffix: str = "") -> Expr:
        return ast.Call(f"{self.family}_{suffix or self.suffix}", tuple(arguments))

    def _create_increment(self, weight: Expr, term: Expr) -> Stmt:
        return self.emitter.create_increment(ast.Binary("*", weight, term))

    def add_trials(self, success_weights: Expr, failure_weights: Expr) -> None:
        """Add a binomial as k successes in k trials and 0 successes in n - k, each with its own weight."""
        k, n, probability = self._get_element_arguments()
        failures = [ast.IntLiteral(0), ast.Binary("-", n, k), probability]
        for weights, arguments in ((success_weights, [k, k, probability]), (failure_weights, failures)):
            increment = self._create_increment(
                self._get_element_weight(weights), self._create_call(arguments)
            )
            self.emitter.add_loop(self.count, increment)

    def _add_multinomial_cells(self, weights: Expr) -> None:
        """Add a multinomial, without its multinomial coefficient."""
        emitter, (counts, theta) = self.emitter, self.arguments
        emitter.add_term(
            "0 * $density", density=self._create_call(self.arguments)
        )  # Stan validates the arguments.
        if self.family == "multinomial":
            log_probability: Expr = ast.Call("log", (self._get_element(theta),))
        else:
            log_probability = self._get_element(
                emitter.declare_local(VECTOR, [self.count], ast.Call("log_softmax", (theta,)))
            )
        count = self._get_element(counts)
        increment = self._create_increment(
            ast.Binary("*", self._get_element_weight(weights), count), log_probability
        )
        emitter.add_loop(
            self.count, build_statement("if ($count > 0) $increment;", count=count, increment=increment)
        )

    def add_elements(
        self,
        weights: Expr,
        lower: Expr | None = None,
        upper: Expr | None = None,
        has_variable_support: bool = False,
    ) -> None:
        """Add the density with one weight, or with a vector of `count` weights, truncated if it has bounds."""
        if self.family.startswith("multinomial"):
            self._add_multinomial_cells(weights)
            return
        if lower or upper:
            self._add_truncation(weights, lower, upper, has_variable_support)
        may_use_closed_form = (
            self.uses_closed_forms and "cdf" not in self.suffix and not weights.type.is_scalar
        )
        if may_use_closed_form and try_add_closed_form(
            self.emitter, self.family, self.suffix, self.arguments, weights
        ):
            return
        weight = self._get_element_weight(weights)
        increment = self._create_increment(weight, self._create_call(self._get_element_arguments()))
        is_guarded = has_variable_support and self.family in VARIABLE_SUPPORT_FAMILIES
        self.emitter.add_loop(self.count, skip_if_zero_weight(weight, increment) if is_guarded else increment)

    def _add_truncation(
        self, weights: Expr, lower: Expr | None, upper: Expr | None, has_variable_support: bool
    ) -> None:
        """Subtract the log probability of lying within the bounds, and reject a variate outside them."""
        emitter, weight = self.emitter, self._get_element_weight(weights)
        variate, *parameters = self._get_element_arguments()
        # A discrete variate may equal its lower bound.
        below = build_expression("$lower - 1", lower=lower) if lower and self.suffix.endswith("mf") else lower
        log_cdfs = [self._create_call([bound, *parameters], "lcdf") for bound in (upper, below) if bound]
        if below and not upper:
            normalizer = self._create_call([below, *parameters], "lccdf")
        else:
            normalizer = ast.Call("log_diff_exp", tuple(log_cdfs)) if below else log_cdfs[0]
        if any(self.is_vectorized[1:]):
            emitter.add_loop(self.count, self._create_increment(ast.Unary("-", weight), normalizer))
        else:
            template = "-$n * $w * $normalizer" if weights.type.is_scalar else "-sum($w) * $normalizer"
            emitter.add_term(template, n=self.count, w=weights, normalizer=normalizer)
        violations = [
            ast.Binary(operator, variate, bound) for operator, bound in (("<", lower), (">", upper)) if bound
        ]
        is_outside = reduce(lambda left, right: ast.Binary("||", left, right), violations)
        rejection = build_statement("if ($is_outside) target += negative_infinity();", is_outside=is_outside)
        emitter.add_loop(
            self.count, skip_if_zero_weight(weight, rejection) if has_variable_support else rejection
        )
