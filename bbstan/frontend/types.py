"""Stan's types without their sizes, and the types that operators and subscripts give."""

from collections.abc import Sequence
from typing import NamedTuple


class Type(NamedTuple):
    """A Stan type without sizes or constraints."""

    base: str
    """`int`, `real`, `vector`, `row_vector`, `matrix`, `tuple`, or `unknown` for complex and rare types."""
    array_rank: int = 0
    members: tuple["Type", ...] = ()
    """The member types of a tuple."""

    @property
    def rank(self) -> int:
        """The number of subscripts that select one scalar."""
        return self.array_rank + {"vector": 1, "row_vector": 1, "matrix": 2}.get(self.base, 0)

    @property
    def is_scalar(self) -> bool:
        return self.base in ("int", "real") and not self.array_rank

    @property
    def is_nested(self) -> bool:
        """True for an array of containers, which Stan's `sum` does not accept."""
        return self.array_rank > 0 and self.rank > 1

    def add_array_dimensions(self, count: int) -> "Type":
        return self._replace(array_rank=self.array_rank + count)


INT, REAL, UNKNOWN = Type("int"), Type("real"), Type("unknown")
VECTOR, ROW_VECTOR, MATRIX = Type("vector"), Type("row_vector"), Type("matrix")
INT_ARRAY, REAL_ARRAY = Type("int", 1), Type("real", 1)

COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
_INTEGER_OPERATORS = (*COMPARISON_OPERATORS, "&&", "||", "%", "%/%")
_PRODUCT_TYPES = {
    (MATRIX, VECTOR): VECTOR,
    (MATRIX, MATRIX): MATRIX,
    (ROW_VECTOR, MATRIX): ROW_VECTOR,
    (ROW_VECTOR, VECTOR): REAL,
    (VECTOR, ROW_VECTOR): MATRIX,
}


def infer_binary_type(operator: str, left: Type, right: Type) -> Type:
    """Return the type of `left operator right`."""
    if operator in _INTEGER_OPERATORS:
        return INT
    if left.is_scalar and right.is_scalar:
        return INT if left == right == INT and "^" not in operator else REAL
    if "unknown" in (left.base, right.base):
        return UNKNOWN
    if operator == "*" and (left, right) in _PRODUCT_TYPES:
        return _PRODUCT_TYPES[left, right]
    if operator == "/" and right == MATRIX:
        return left
    return right if operator == "\\" or left.is_scalar else left


def infer_transpose_type(operand: Type) -> Type:
    return {MATRIX: MATRIX, VECTOR: ROW_VECTOR, ROW_VECTOR: VECTOR}.get(operand, UNKNOWN)


def infer_index_type(base: Type, is_single: Sequence[bool]) -> Type:
    """Return the type of `base[...]`. `is_single` is True for each subscript that is one integer."""
    array_rank = base.array_rank - sum(is_single[: base.array_rank])
    row, column = (*is_single[base.array_rank :], False, False)[:2]
    if base.base == "matrix":
        bases = {(True, True): "real", (True, False): "row_vector", (False, True): "vector"}
        return Type(bases.get((row, column), "matrix"), array_rank)
    return Type("real" if row and base.base != "unknown" else base.base, array_rank, base.members)


def promote_types(types: Sequence[Type]) -> Type:
    """Return the common type of a conditional's branches or an array literal's elements."""
    return next((candidate for candidate in types if candidate.base != "int"), types[-1])


def count_promotions(actual: Type, declared: Type) -> int | None:
    """Return how many promotions pass `actual` as an argument of type `declared`, or None if none can."""
    if actual == declared or "unknown" in (actual.base, declared.base):
        return 0
    if actual.base == declared.base == "tuple":
        return 0
    return 1 if actual == Type("int", declared.array_rank) and declared.base == "real" else None


def to_real_type(declared_type: Type) -> Type:
    """Promote `int`, or an array of it, to `real`. Any other type is unchanged."""
    return declared_type._replace(base="real") if declared_type.base == "int" else declared_type
