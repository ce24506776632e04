"""Declared sizes, which show the variables that share their rows, and the values of expressions of the data."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from bbstan.errors import WeightingError
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Expr, Symbol
from bbstan.frontend.constant_evaluation import evaluate_constant
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import build_expression, rewrite_expression
from bbstan.frontend.signatures import is_first_size_function
from bbstan.frontend.types import INT, MATRIX

StanEvaluator = Callable[[Expr], np.ndarray]
"""Runs Stan to get the elements of a vector expression of data and transformed data."""


class DeclaredSizes:
    """The sizes of the variables that have rows.

    A size is identified by a key: its canonical text, after resolving aliases such as `int J = N` and `size(y)`.
    A variable's rows run along its first axis, or along its second if it is in `by_column`.
    """

    def __init__(
        self,
        program: Program,
        data: Mapping[str, Any],
        stan_evaluator: StanEvaluator | None = None,
        by_column: frozenset[str] = frozenset(),
    ) -> None:
        self.program, self.stan_evaluator, self.by_column = program, stan_evaluator, by_column
        names = [declaration.name for declaration in program.get_declarations("data")]
        self.data = {name: data[name] for name in names if name in data}
        self.symbols: dict[str, Symbol] = {}
        """The data, and the computed variables that have rows of their own, in the order of declaration."""
        self.keys: dict[str, str] = {}
        """For a container, the key of its number of rows. For an integer, the key of its value."""
        self._expressions: dict[str, Expr] = {}
        self._aliases = _find_aliases(program)
        for name, definition in self._aliases.items():
            if (value := evaluate_constant(definition, self.data)) is not None:
                self.data[name] = value

    def get_row_axis(self, symbol: Symbol) -> int:
        return 1 if symbol.name in self.by_column else 0

    def register_variable(self, symbol: Symbol) -> None:
        self.symbols[symbol.name] = symbol
        if symbol.shape:
            self.keys[symbol.name] = self.get_key(symbol.shape[self.get_row_axis(symbol)])
        elif symbol.type == INT or not symbol.type.is_scalar:
            self.keys[symbol.name] = symbol.name

    def get_key(self, size: Expr) -> str:
        match size:
            case ast.Name(name, symbol=Symbol(scope="transformed data")) if name in self._aliases:
                return self.get_key(self._aliases[name])
            case ast.Call(function, (ast.Name(name, symbol=Symbol() as symbol),)) if name in self.symbols:
                if symbol.shape and is_first_size_function(function, symbol.type):
                    return self.get_key(symbol.shape[0])
        key = format_expression(size).replace(" ", "")
        self._expressions.setdefault(key, size)
        return key

    def get_expression(self, key: str) -> Expr:
        return self._expressions.get(key) or ast.Name(key)

    def is_first_size(self, expression: Expr, symbol: Symbol) -> bool:
        """Return True if an expression equals a variable's first size once all aliases are expanded."""

        def expand_aliases(original: Expr, rebuilt: Expr) -> Expr:
            match original:
                case ast.Name(name, symbol=Symbol(scope="transformed data")) if name in self._aliases:
                    return rewrite_expression(self._aliases[name], expand_aliases)
            return rebuilt

        texts = [
            format_expression(rewrite_expression(size, expand_aliases))
            for size in (expression, *symbol.shape[:1])
        ]
        return texts[0] in texts[1:]

    def try_evaluate_key(self, key: str) -> int | None:
        """Return a key's value, or None if only Stan can compute it."""
        value = evaluate_constant(self.get_expression(key), self.data)
        return int(value) if isinstance(value, int | np.integer) else None

    def evaluate_key(self, key: str) -> int:
        return int(self.evaluate_scalar(self.get_expression(key)))

    def evaluate_scalar(self, expression: Expr) -> float:
        """Return the value of a scalar expression of data and transformed data."""
        value = evaluate_constant(expression, self.data)
        return float(self._run_stan(build_expression("[$x]'", x=expression))[0] if value is None else value)

    def evaluate_shape(self, symbol: Symbol) -> list[int]:
        return [int(self.evaluate_scalar(size)) for size in symbol.shape]

    def evaluate_elements(self, symbol: Symbol) -> np.ndarray | None:
        """Return the value of a container of data or transformed data, or None if Stan cannot flatten it."""
        if symbol.name in self.data:
            return np.asarray(self.data[symbol.name], dtype=float)
        if symbol.type.array_rank and symbol.type.base not in ("int", "real"):
            return None
        template = "to_vector(to_array_1d($x'))" if symbol.type == MATRIX else "to_vector(to_array_1d($x))"
        return self._run_stan(build_expression(template, x=symbol)).reshape(self.evaluate_shape(symbol))

    def evaluate_switch(self, condition: Expr) -> bool | None:
        """Return the value of a condition that reads only scalar data, or None for any other condition."""
        if not all(name in self.data and np.ndim(self.data[name]) == 0 for name in condition.variable_names):
            return None
        value = evaluate_constant(condition, self.data)
        return None if value is None else bool(value)

    def _run_stan(self, vector: Expr) -> np.ndarray:
        if self.stan_evaluator is None:
            raise WeightingError(
                f"{self.program.source.name}: cannot evaluate {format_expression(vector)} without running the program."
            )
        return self.stan_evaluator(vector)

    def count_parameters(self, names: Iterable[str]) -> int:
        """Return the number of constrained values in these parameters."""
        parameters = [
            item.symbol for item in self.program.get_declarations("parameters") if item.name in names
        ]
        return sum(math.prod(self.evaluate_shape(symbol)) for symbol in parameters)

    def has_same_length(self, symbol: Symbol, names: Iterable[str]) -> bool:
        """Return True if a top-level vector is declared with one element for each row of all these data."""
        if len(symbol.shape) != 1 or symbol.scope in ("local", "argument"):
            return False
        return all(self.keys.get(name) == self.get_key(symbol.shape[0]) for name in names)

    def exceeds_row_count(self, symbol: Symbol, axis: int, name: str) -> bool:
        """Return True if an axis of a variable is known to be longer than the data variable `name` has rows."""
        if not 0 <= axis < len(symbol.shape):
            return False
        length, row_count = (
            evaluate_constant(symbol.shape[axis], self.data),
            self.try_evaluate_key(self.keys[name]),
        )
        return isinstance(length, int) and row_count is not None and length > row_count

    def find_parameters_sized_by(self, key: str) -> frozenset[str]:
        """Return the parameters with a size that is this key, or that shares a variable with it, as `N - 1` does."""
        names = self.get_expression(key).variable_names
        return frozenset(
            declaration.name
            for declaration in self.program.get_declarations("parameters")
            if any(
                self.get_key(size) == key or size.variable_names & names for size in declaration.symbol.shape
            )
        )


def _find_aliases(program: Program) -> dict[str, Expr]:
    """Return the definition of each integer of transformed data that is set only where it is declared."""
    assigned_names = {
        node.target.name
        for node in program.iter_nodes("transformed data")
        if isinstance(node, ast.Assign) and isinstance(node.target, ast.Name)
    }
    return {
        declaration.name: declaration.value
        for declaration in program.get_declarations("transformed data")
        if declaration.symbol.type == INT and declaration.value and declaration.name not in assigned_names
    }
