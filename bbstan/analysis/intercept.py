"""Whether a program supplies the intercept for a design matrix, so that the matrix needs no column of ones."""

from collections.abc import Mapping, Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_

from bbstan.analysis.interpreter import BudgetExceededError, Domain, Interpreter
from bbstan.frontend import Program, ast
from bbstan.frontend.ast import Call, Expr, Symbol
from bbstan.frontend.signatures import SIZE_FUNCTIONS

_LOCATION_FAMILIES = ("normal", "student_t", "cauchy", "double_exponential", "logistic")
_RESHAPING_FUNCTIONS = ("to_vector", "to_row_vector", "to_array_1d", "to_matrix", "transpose", "col", "row")
_REPEATING_FUNCTIONS = ("rep_vector", "rep_row_vector", "rep_array", "rep_matrix")
_PRODUCT_FUNCTIONS = ("dot_product", "rows_dot_product", "columns_dot_product", "multiply")


class _Tag(Flag):
    """What a value contains."""

    NONE = 0
    MATRIX = auto()
    """Elements of the design matrix, possibly rescaled or rotated."""
    MEAN = auto()
    """Means of the design matrix's columns."""
    CENTRED = auto()
    """Elements of the design matrix less their column means, which turns a column of ones into zeros."""
    ONES = auto()
    """A column of ones that the program creates."""
    COEFFICIENTS = auto()
    """Elements of a parameter container."""
    LINEAR = auto()
    """An additive term that is the design matrix times coefficients."""
    CONSTANT = auto()
    """An additive parameter that is the same for every row. It must hold on every path."""
    EXPONENTIAL = auto()
    """`exp` of a linear predictor, for which a constant factor is an intercept."""
    WITH_INTERCEPT = auto()
    """A nonlinear function of a linear predictor that has an intercept."""
    WITHOUT_INTERCEPT = auto()
    """A nonlinear function of a linear predictor that has none."""


_Store = Mapping[Symbol, _Tag]


def has_intercept(program: Program, matrix_name: str) -> bool:
    """Return True if every linear predictor in the data matrix `matrix_name` has an intercept already.

    An undecided case returns False: a second intercept is redundant, but a missing one biases every coefficient.
    """
    domain = _InterceptDomain(matrix_name)
    try:
        for _ in range(2):  # a prior that centres group effects on a parameter may follow the likelihood
            domain.store = {}
            for block_name in ("transformed data", "transformed parameters", "model"):
                domain.interpreter.run_statements(program.get_statements(block_name))
    except (BudgetExceededError, RecursionError):
        return False
    tags = _combine_tags(list(domain.tags_by_term.values()))
    return (
        _Tag.WITH_INTERCEPT in tags and _Tag.WITHOUT_INTERCEPT not in tags and not domain.skips_first_column
    )


def _combine_tags(tags: Sequence[_Tag]) -> _Tag:
    return reduce(or_, tags, _Tag.NONE)


def _join_tags(first: _Tag, second: _Tag) -> _Tag:
    return (first | second) & ~_Tag.CONSTANT | first & second


def _apply_nonlinearity(tags: _Tag) -> _Tag:
    """Return the tags of a nonlinear function of a value: no intercept can be added to its predictor any more."""
    if _Tag.LINEAR in tags:
        tags |= _Tag.WITH_INTERCEPT if _Tag.CONSTANT in tags else _Tag.WITHOUT_INTERCEPT
    return tags & ~(_Tag.LINEAR | _Tag.CONSTANT | _Tag.EXPONENTIAL)


def _add_tags(operator: str, left: _Tag, right: _Tag) -> _Tag:
    tags = (left | right) & ~(_Tag.EXPONENTIAL | _Tag.ONES)
    if operator == "-" and _Tag.MATRIX in left and _Tag.MEAN in right:
        return tags & ~(_Tag.MATRIX | _Tag.MEAN) | _Tag.CENTRED
    return tags


def _is_fixed_scalar(expression: Expr) -> bool:
    """Return True if an expression reads only literals and scalar data, and so is the same for every row."""
    return all(symbol.is_data and symbol.type.is_scalar for symbol in expression.symbols)


def _get_parameter(expression: Expr) -> Symbol | None:
    """Return the parameter of `a` or `a[j]`, or None for any other expression."""
    root = ast.get_root_name(expression)
    return root.symbol if root and root.symbol and root.symbol.scope == "parameters" else None


def _is_cutpoints(symbol: Symbol | None) -> bool:
    return bool(symbol and symbol.type_spec and symbol.type_spec.kind == "ordered")


def _starts_at_two(subscript: Expr, first_index: int = 2) -> bool:
    """Return True if a subscript is a range or a loop variable whose lowest value is `first_index`."""
    match subscript:
        case ast.Slice(ast.IntLiteral(low)) | ast.Name(symbol=Symbol(loop=ast.For(low=ast.IntLiteral(low)))):
            return low == first_index
        case ast.Binary("+", variable, ast.IntLiteral(1)) | ast.Binary("+", ast.IntLiteral(1), variable):
            return _starts_at_two(variable, first_index - 1)
    return False


class _InterceptDomain(Domain[_Store]):
    def __init__(self, matrix_name: str) -> None:
        self.matrix_name = matrix_name
        self.interpreter = Interpreter(self)
        self.tags_by_term: dict[tuple[ast.Node, ...], _Tag] = {}
        """The tags that reach each density call or target increment, keyed by that node and its callers."""
        self.centred_effects: set[Symbol] = set()
        """The parameters whose prior has a constant parameter as its location."""
        self.skips_first_column = False
        """True if the program expects the ones in the first column and sets it aside, as brms's programs do."""
        self._returned_tags: list[_Tag] = []

    def join_stores(self, first: _Store, second: _Store) -> _Store:
        return {
            **second,
            **{symbol: _join_tags(tags, second.get(symbol, tags)) for symbol, tags in first.items()},
        }

    def exit_loop(self, loop: ast.Loop, entry_store: _Store) -> None:
        """Keep the store, since a loop over the rows runs at least once."""

    def execute_statement(self, statement: ast.Stmt) -> None:
        match statement:
            case ast.Declare(value=None):
                self.store = {
                    symbol: tags for symbol, tags in self.store.items() if symbol is not statement.symbol
                }
            case ast.Declare(value=Expr() as value):
                tags = self._evaluate_tags(value)
                self.store = {**self.store, statement.symbol: tags}
            case ast.Assign():
                self._execute_assignment(statement)
            case ast.Tilde():
                self._evaluate_tags(statement.density)
            case ast.TargetIncrement(value):
                self._record_term(statement, self._evaluate_tags(value))
            case ast.CallStatement(call):
                self._evaluate_tags(call)
            case ast.Return(Expr() as value):
                self._returned_tags.append(self._evaluate_tags(value))

    def _execute_assignment(self, statement: ast.Assign) -> None:
        target, value = statement.target, statement.value
        tags = self._evaluate_tags(
            value if statement.operator == "=" else ast.Binary(statement.operator[:-1], target, value)
        )
        root = ast.get_root_name(target)
        if root is None or root.symbol is None:
            return
        if isinstance(target, ast.Index) and root.symbol in self.store:
            previous = self.store[root.symbol]
            # A range or a loop variable is taken to cover its axis. Any other subscript changes only some elements.
            covers_all = all(
                isinstance(subscript, ast.Slice) or any(symbol.loop for symbol in subscript.symbols)
                for subscript in target.subscripts
            ) and not any(
                isinstance(node, ast.Index) for subscript in target.subscripts for node in subscript.walk()
            )
            tags = tags | previous & _Tag.ONES if covers_all else _join_tags(previous, tags)
        self.store = {**self.store, root.symbol: tags}

    def _record_term(self, node: ast.Node, tags: _Tag) -> None:
        self.tags_by_term[(*self.interpreter.calls, node)] = _apply_nonlinearity(tags)

    def _evaluate_tags(self, expression: Expr) -> _Tag:
        self.interpreter.count_steps(expression)
        if parameter := _get_parameter(expression):
            indexes = [
                item for node in expression.walk() if isinstance(node, ast.Index) for item in node.subscripts
            ]
            is_constant = expression.type.is_scalar and (
                all(map(_is_fixed_scalar, indexes)) or _is_cutpoints(parameter)
            )
            tags = _Tag.COEFFICIENTS if parameter.type.rank else _Tag.NONE
            return tags | _Tag.CONSTANT if is_constant or parameter in self.centred_effects else tags
        match expression:
            case ast.Name(name, symbol=Symbol() as symbol):
                is_matrix = name == self.matrix_name and symbol.scope == "data"
                return _Tag.MATRIX if is_matrix else self.store.get(symbol, _Tag.NONE)
            case ast.Index(base, subscripts):
                tags = self._evaluate_tags(base)
                selects_column = len(subscripts) == 2 or (
                    base.type.rank == 1 and base.type.base == "row_vector"
                )
                self.skips_first_column |= (
                    tags == _Tag.MATRIX and selects_column and _starts_at_two(subscripts[-1])
                )
                return tags
            case ast.Transpose(operand) | ast.Unary("+" | "-", operand):
                return self._evaluate_tags(operand)
            case ast.Binary("+" | "-" as operator, left, right):
                return _add_tags(operator, self._evaluate_tags(left), self._evaluate_tags(right))
            case ast.Binary("*" | ".*" | "/" | "./", left, right):
                return self._evaluate_product(left, right)
            case ast.Conditional(_, if_true, if_false):
                return _join_tags(self._evaluate_tags(if_true), self._evaluate_tags(if_false))
            case Call():
                return self._evaluate_call(expression)
        return self._evaluate_nonlinear([child for child in expression.children if isinstance(child, Expr)])

    def _evaluate_nonlinear(self, operands: Sequence[Expr]) -> _Tag:
        return _combine_tags([_apply_nonlinearity(self._evaluate_tags(operand)) for operand in operands])

    def _evaluate_product(self, left: Expr, right: Expr) -> _Tag:
        left_tags, right_tags = self._evaluate_tags(left), self._evaluate_tags(right)
        for tags, other_tags, other in ((left_tags, right_tags, right), (right_tags, left_tags, left)):
            if _is_fixed_scalar(other):
                return tags
            if tags & (_Tag.MATRIX | _Tag.CENTRED) and _Tag.COEFFICIENTS in other_tags:
                needs_no_ones = _Tag.ONES in tags or _Tag.MATRIX not in tags
                return _Tag.LINEAR | _Tag.CONSTANT if needs_no_ones else _Tag.LINEAR
            if _Tag.EXPONENTIAL in tags and _Tag.CONSTANT in other_tags:
                return _Tag.WITH_INTERCEPT
        return _apply_nonlinearity(left_tags) | _apply_nonlinearity(right_tags)

    def _evaluate_call(self, call: Call) -> _Tag:
        name, arguments = call.function, call.arguments
        if call.definition:
            return self._evaluate_user_function(call)
        if call.suffix:
            self._record_term(call, self._evaluate_density(call))
            return _Tag.NONE
        match name, arguments:
            case ("rep_vector", (ast.IntLiteral(1) | ast.RealLiteral(value=1.0), _)) | ("ones_vector", _):
                return _Tag.ONES
            case (_, (operand, *_)) if name in _RESHAPING_FUNCTIONS + _REPEATING_FUNCTIONS:
                tags = self._evaluate_tags(operand)
                self.skips_first_column |= (
                    name == "col" and tags == _Tag.MATRIX and _starts_at_two(arguments[1])
                )
                return tags
            case (_, (left, right)) if name in _PRODUCT_FUNCTIONS:
                return self._evaluate_product(left, right)
            case "sum", (ast.Binary(".*", left, right),):
                return self._evaluate_product(left, right)
            case "fma", (left, right, addend):
                return self._evaluate_product(left, right) | self._evaluate_tags(addend)
            case "log", (operand,) if self._evaluate_tags(operand) == _Tag.CONSTANT:
                return _Tag.CONSTANT
            case "exp", (operand,):
                tags = self._evaluate_tags(operand)
                return _apply_nonlinearity(tags) | (_Tag.EXPONENTIAL if _Tag.LINEAR in tags else _Tag.NONE)
        tags = _Tag.NONE if name in SIZE_FUNCTIONS else self._evaluate_nonlinear(arguments)
        if _Tag.MATRIX in tags and name == "block":
            self.skips_first_column |= isinstance(arguments[2], ast.IntLiteral) and arguments[2].value == 2
        if name in ("mean", "sd", "variance") and tags & (_Tag.MATRIX | _Tag.CENTRED):
            return _Tag.MEAN if name == "mean" else _Tag.NONE
        return tags

    def _evaluate_user_function(self, call: Call) -> _Tag:
        if not self.interpreter.can_enter_call(call):
            return self._evaluate_nonlinear(call.arguments)
        argument_tags = [
            self._evaluate_tags(argument) if argument else _Tag.NONE for argument in call.bound_arguments
        ]
        outer_returned_tags, self._returned_tags = self._returned_tags, []
        with self.interpreter.enter_call(call, {}) as definition:
            self.store = {
                formal.symbol: tags for formal, tags in zip(definition.arguments, argument_tags, strict=True)
            }
            self.interpreter.run_statements([definition.body])
        tags = reduce(_join_tags, self._returned_tags or [_Tag.NONE])
        self._returned_tags = outer_returned_tags
        if call.suffix:
            self._record_term(call, tags)
        return tags

    def _evaluate_density(self, call: Call) -> _Tag:
        """Return the tags of a built-in distribution's arguments."""
        if len(call.arguments) < 2:
            return _Tag.NONE
        outcome, *arguments = call.arguments
        family = call.family
        has_implicit_intercept = family.startswith("ordered_") and _is_cutpoints(
            _get_parameter(arguments[-1])
        )
        if family.startswith("binomial") or family == "student_t":
            arguments = arguments[1:]  # the trials or the degrees of freedom come first
        if not family.endswith("_glm"):
            location, *others = arguments
            tags = self._evaluate_tags(location)
        elif family.startswith("ordered_"):
            tags, others = self._evaluate_product(arguments[0], arguments[1]), []
        else:
            matrix, location, coefficients, *others = arguments
            tags = self._evaluate_product(matrix, coefficients) | self._evaluate_tags(location)
        if family.startswith("categorical") and family != "categorical":
            # A parameter vector has one element for each category, and is the same for every row.
            terms = (
                location.children
                if isinstance(location, ast.Binary) and location.operator == "+"
                else [location]
            )
            has_implicit_intercept = any(
                isinstance(term, ast.Name) and _get_parameter(term) for term in terms
            )
        if family in _LOCATION_FAMILIES:
            effects = _get_parameter(outcome)
            if effects and effects.type.rank and _Tag.CONSTANT in tags:
                self.centred_effects.add(effects)
            if isinstance(outcome, ast.Binary) and outcome.operator == "-":  # a residual
                tags |= self._evaluate_tags(outcome)
        return _apply_nonlinearity(
            tags | _Tag.CONSTANT if has_implicit_intercept else tags
        ) | self._evaluate_nonlinear(others)
