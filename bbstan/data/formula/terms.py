"""Expansion of a formula into terms, by the rules of R's `terms.formula`."""

from collections.abc import Iterable
from dataclasses import dataclass

from bbstan.data.formula.syntax import Expr, FormulaError, Literal, Name, Operation
from bbstan.errors import LimitExceededError

MAX_TERMS = 10_000
Term = frozenset[int]
"""The indexes of the variables that a term multiplies."""


@dataclass(frozen=True)
class Terms:
    """An expanded formula."""

    variables: list[Expr]
    """The distinct variables, such as `age` and `log(dose)`, in order of appearance."""
    terms: list[Term]
    """Main effects first, then interactions of increasing order."""
    intercept: bool | None
    """True for an explicit `1`, False for `0` or `- 1`, and None if the formula has neither."""


def expand_terms(formula: Expr) -> Terms:
    """Expand `*`, `:`, `/`, `^`, `%in%` and `-`. Raise FormulaError where R would ignore part of the formula."""
    expander = _TermExpander()
    terms = expander.expand_sum(formula, is_top_level=True)
    return Terms(list(expander.variable_indexes), sorted(terms, key=len), expander.intercept)


def _remove_duplicates(terms: Iterable[Term]) -> list[Term]:
    return list(dict.fromkeys(terms))


def _multiply_terms(left: list[Term], right: list[Term]) -> list[Term]:
    products: dict[Term, None] = {}
    for left_term in left:
        products.update(dict.fromkeys(left_term | right_term for right_term in right))
        if len(products) > MAX_TERMS:
            raise LimitExceededError(
                f"The formula expands to more than {MAX_TERMS:,} terms. Use fewer interactions."
            )
    return list(products)


class _TermExpander:
    def __init__(self) -> None:
        self.variable_indexes: dict[Expr, int] = {}
        self.intercept: bool | None = None

    def expand_sum(self, node: Expr, is_top_level: bool = False) -> list[Term]:
        """Expand a chain of `+` and `-`. Only the top-level chain may hold the intercept's 0 or 1."""
        signed_operands: list[tuple[str, Expr]] = []
        while isinstance(node, Operation) and node.operator in ("+", "-", "("):
            if node.operator != "(":
                signed_operands.append((node.operator, node.operands[-1]))
                if len(node.operands) == 1:
                    break
            node = node.operands[0]
        else:
            signed_operands.append(("+", node))
        terms: dict[Term, None] = {}
        for sign, operand in reversed(signed_operands):
            if (
                isinstance(operand, Operation)
                and operand.operator == "-"
                and sign == "+"
                and len(operand.operands) == 1
            ):
                sign, operand = "-", operand.operands[0]  # `x + -1`
            if is_top_level and isinstance(operand, Literal) and operand.value in (0, 1):
                self.intercept = (operand.value == 1) == (sign == "+")
            elif sign == "+":
                terms.update(dict.fromkeys(self._expand_operand(operand, is_top_level)))
            else:
                removed = self._expand_operand(operand)
                if terms.keys().isdisjoint(removed):
                    raise FormulaError(
                        f"`- {operand.text}` removes no term. For a difference, write I(a - b)."
                    )
                terms = {term: None for term in terms if term not in removed}
        return list(terms)

    def _expand_operand(self, node: Expr, is_top_level: bool = False) -> list[Term]:
        if isinstance(node, Literal):
            raise FormulaError(f"{node.text} is not a term. Put arithmetic inside I(), as in I(2 * x).")
        if isinstance(node, Name) and node.name == ".":
            raise FormulaError("`.` is not supported. Name the columns.")
        if not isinstance(node, Operation):
            return self._register_variable(node)
        if node.operator == "|":
            raise FormulaError("give only the predictors, with no `|`. Declare group effects in the program.")
        if (
            node.operator == "("
            and isinstance(inner := node.operands[0], Operation)
            and inner.operator in ("<", "<=", ">", ">=", "==", "!=")
        ):
            return self._register_variable(inner)
        if node.operator in ("+", "-", "("):
            return self.expand_sum(node, is_top_level)
        if node.operator == "^":
            return self._expand_power(node)
        if node.operator not in (":", "*", "/", "%in%"):
            raise FormulaError(f"`{node.operator}` is not a formula operator. Put its expression inside I().")
        left, right = (self._expand_operand(operand) for operand in node.operands)
        if not left or not right or (len(left) == 1 and left == right):
            raise FormulaError(
                f"{node.text} adds no column. For arithmetic, write I({node.text.replace(':', '*')})."
            )
        if node.operator == "%in%":
            return _multiply_terms(left, [frozenset().union(*right)])
        if node.operator == "/":
            return _remove_duplicates(left + _multiply_terms([frozenset().union(*left)], right))
        products = _multiply_terms(left, right)
        return products if node.operator == ":" else _remove_duplicates(left + right + products)

    def _expand_power(self, node: Operation) -> list[Term]:
        base, exponent = self._expand_operand(node.operands[0]), node.operands[1]
        if len(base) < 2:
            raise FormulaError(
                f"{node.text} adds no column, since `^` crosses terms. For a power, write I({node.text})."
            )
        order = exponent.value if isinstance(exponent, Literal) else None
        if not isinstance(order, float) or order < 2 or not order.is_integer():
            raise FormulaError(f"the order of interactions in {node.text} must be an integer above 1.")
        terms = base
        for _ in range(min(int(order), len(base) + 1) - 1):
            terms = _multiply_terms(base, terms)
        return terms

    def _register_variable(self, node: Expr) -> list[Term]:
        return [frozenset([self.variable_indexes.setdefault(node, len(self.variable_indexes))])]
