"""Which variables and statements of a procedure depend on the point, so that stanli cannot fold them at loading."""

from collections.abc import Container, Iterable
from functools import cached_property

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Expression, Statement

_SHAPE_QUERIES = {"rows", "cols", "size", "num_elements", "dims", "FnLength"}
_SIZED_RESULT_PREFIXES = ("rep_", "linspaced_", "zeros_", "ones_", "one_hot_", "identity_", "uniform_simplex")
_SLICING_FUNCTIONS = {
    "IndexBetween",
    "IndexUpfrom",
    "head",
    "tail",
    "segment",
    "block",
    "sub_col",
    "to_matrix",
}


def list_extents(statements: list[Statement]) -> list[Expression]:
    """Return the expressions that determine a size: in declarations, slices and calls such as `rep_vector`.

    The bounds in `sum(v[1:k])` or `log_sum_exp(v[1:k])` are not among them, because no container of that size is built.
    """
    extents = [
        size
        for node in mir.list_statements(statements)
        if isinstance(node, mir.Declare)
        for size in node.sized_type.sizes
    ]
    expressions = mir.list_expressions(statements)
    reduced_indices = set()
    for node in expressions:
        match node:
            case mir.Call("sum" | "log_sum_exp", [mir.Indexed(mir.Variable(), [index])]):
                reduced_indices.add(index)
        if (
            node not in reduced_indices
            and isinstance(node, mir.Call)
            and (node.name in _SLICING_FUNCTIONS or node.name.startswith(_SIZED_RESULT_PREFIXES))
        ):
            arguments = node.arguments[1:] if node.name.startswith("rep_") else node.arguments
            extents += [argument for argument in arguments if argument.type[:2] == mir.INT[:2]]
    return [extent for extent in extents if not isinstance(extent, mir.Literal)]


def is_shape_query(expression: Expression) -> bool:
    return isinstance(expression, mir.Call) and expression.name in _SHAPE_QUERIES


def has_mutable_upper_bound(loop: mir.For) -> bool:
    """Return True if the upper bound, which Stan evaluates before every iteration, can change."""
    return _reads_varying([loop.upper], mir.get_assigned_names(loop.body))


def _reads_varying(
    expressions: Iterable[Expression], names: set[str], excluded_names: Container[str] = ()
) -> bool:
    worklist = list(expressions)
    for node in worklist:
        if isinstance(node, mir.Variable):
            if node.name in names and node.name not in excluded_names:
                return True
        elif isinstance(node, mir.Call) and (node.name == "FnReadParam" or mir.is_stateful(node)):
            return True
        elif not is_shape_query(node):
            worklist += node.operands
    return False


class Dependence:
    """A flow-insensitive analysis. It needs distinct names for locals and no jumps, so it runs after inlining."""

    def __init__(self, procedure: list[Statement], argument_names: Iterable[str] = ()) -> None:
        self.varying_names = set(argument_names)
        """The variables whose value can depend on a parameter, a random number or the target."""
        self.declared_types: dict[str, mir.SizedType] = {}
        self._statements = mir.list_statements(procedure)
        self.local_names = {node.name for node in self._statements if isinstance(node, mir.Declare | mir.For)}
        name_count = -1
        while name_count < len(self.varying_names):
            name_count = len(self.varying_names)
            self._mark_varying(procedure, is_conditional=False)

    def is_varying(self, expressions: Iterable[Expression]) -> bool:
        """Sizes never vary, because `subset.py` refuses a program in which they could."""
        return _reads_varying(expressions, self.varying_names)

    @cached_property
    def _constant_assigned_names(self) -> set[str]:
        """The variables that can hold a value that is known at loading, at least for a time."""
        assignments = [node for node in self._statements if isinstance(node, mir.Assign)]
        names: set[str] = set()
        while new_names := {
            node.name
            for node in assignments
            if node.name not in names and not _reads_varying([node.value], self.varying_names, names)
        }:
            names |= new_names
        return names

    def is_never_constant(self, name: str) -> bool:
        """Return True for a parameter, or a variable whose every assigned value is varying."""
        return name in self.varying_names and name not in self._constant_assigned_names

    def may_be_folded_sometimes(self, statement: Statement) -> bool:
        """Return True if the condition or bounds could be known at loading in some iterations and not in others."""
        return any(
            (isinstance(node, mir.Variable) and node.name in self._constant_assigned_names)
            or (isinstance(node, mir.Logical | mir.Ternary) and self.is_varying([node]))
            for node in mir.list_subexpressions(statement.expressions)
        ) and not any(map(mir.is_stateful, mir.list_subexpressions(statement.expressions)))

    @cached_property
    def has_varying_branches(self) -> bool:
        """True if the point can decide whether some statement or operand is evaluated."""
        roots = (root for node in self._statements for root in node.expressions)
        return any(map(self.is_runtime_control, self._statements)) or any(
            isinstance(node, mir.Ternary | mir.Logical) and self.is_varying(node.operands[:1])
            for node in mir.list_subexpressions(roots)
        )

    @cached_property
    def has_runtime_control(self) -> bool:
        """False if stanli is certain to resolve every branch and loop at loading."""
        return self.has_varying_branches or any(map(self._may_be_unresolved, self._statements))

    def _may_be_unresolved(self, statement: Statement) -> bool:
        match statement:
            case mir.If(condition):
                return bool(mir.get_variable_names([condition]) & self._constant_assigned_names)
            case mir.For(upper=upper, body=body):
                return bool(mir.get_variable_names([upper]) & mir.get_assigned_names(body))
        return isinstance(statement, mir.While)

    def is_runtime_control(self, statement: Statement) -> bool:
        """Return True for a branch or loop whose path depends on the point."""
        return bool(statement.bodies) and self.is_varying(statement.expressions)

    def _mark_varying(
        self, statements: list[Statement], is_conditional: bool, local_names: frozenset[str] = frozenset()
    ) -> None:
        """`local_names` are declared inside the innermost runtime control, which therefore does not make them vary."""
        for statement in statements:
            if isinstance(statement, mir.Declare):
                self.declared_types[statement.name] = statement.sized_type
                local_names |= {statement.name} if is_conditional else set()
                if statement.value and self.is_varying([statement.value]):
                    self.varying_names.add(statement.name)
            elif isinstance(statement, mir.Assign):
                if statement.name not in self.varying_names and (
                    (is_conditional and statement.name not in local_names)
                    or self.is_varying(statement.expressions)
                ):
                    self.varying_names.add(statement.name)
            elif self.is_runtime_control(statement):
                if isinstance(statement, mir.For):
                    self.varying_names.add(statement.name)
                for body in statement.bodies:
                    self._mark_varying(body, is_conditional=True)
            else:
                for body in statement.bodies:
                    self._mark_varying(body, is_conditional, local_names)
