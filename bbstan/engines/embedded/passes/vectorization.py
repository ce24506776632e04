"""Vectorisation of loops whose iterations are independent. stanli would unroll them into scalar operations.

A loop qualifies if its body holds only univariate densities and assignments to element `n` of a vector or an array
of reals, where `n` is the loop variable, and if it reads an assigned variable only as `v[n]`.
"""

from collections.abc import Sequence

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Call, Expression, Indexed, Leaf, Statement, Variable
from bbstan.engines.embedded.passes.dependence import Dependence

_ELEMENTWISE_FUNCTIONS = {
    "PMinus__",
    "exp",
    "log",
    "log1p",
    "log1m",
    "sqrt",
    "square",
    "inv",
    "inv_logit",
    "logit",
}
_VECTOR_OPERATORS = {
    "Plus__": "Plus__",
    "Minus__": "Minus__",
    "Times__": "EltTimes__",
    "Divide__": "EltDivide__",
}
_SCALAR_ONLY_DENSITIES = {"hypergeometric_lpmf", "wiener_lpdf", "discrete_range_lpmf"}


class _NotVectorizableError(Exception):
    pass


def vectorize_loops(statements: list[Statement], dependence: Dependence) -> None:
    """Loops under runtime control flow are left alone: stanli executes those element by element in any case."""
    for index, statement in enumerate(statements):
        if (
            not statement.bodies
            or isinstance(statement, mir.While)
            or dependence.is_runtime_control(statement)
        ):
            continue
        if isinstance(statement, mir.For) and all(
            isinstance(s, mir.Assign | mir.TargetIncrement) for s in statement.body
        ):
            try:
                statements[index] = _Vectorizer(statement, dependence).vectorize_loop()
            except _NotVectorizableError:
                continue
        for body in statement.bodies:
            vectorize_loops(body, dependence)


class _Vectorizer:
    def __init__(self, loop: mir.For, dependence: Dependence) -> None:
        self.loop, self.dependence = loop, dependence
        self.assigned_names = mir.get_assigned_names(loop.body)

    def vectorize_loop(self) -> Statement:
        if not all(map(self.is_invariant, self.loop.expressions)):
            raise _NotVectorizableError
        body = list(map(self.vectorize_statement, self.loop.body))
        return mir.If(mir.create_call("Geq__", mir.INT, self.loop.upper, self.loop.lower), body)

    def is_invariant(self, expression: Expression) -> bool:
        return not any(
            mir.is_stateful(node)
            or (
                isinstance(node, Variable)
                and (node.name == self.loop.name or node.name in self.assigned_names)
            )
            for node in mir.list_subexpressions([expression])
        )

    def is_loop_index(self, indices: Sequence[Expression]) -> bool:
        match indices:
            case [Call("IndexSingle", [Variable(self.loop.name)])]:
                return True
        return False

    def vectorize_statement(self, statement: Statement) -> Statement:
        match statement:
            case mir.TargetIncrement(Call(name, arguments, library=mir.Library.STAN) as density) if (
                name.endswith(("_lpdf", "_lpmf")) and name not in _SCALAR_ONLY_DENSITIES
            ):
                vectorize = self.vectorize_real if name.endswith("_lpdf") else self.vectorize_scalar
                if all(argument.type.is_scalar for argument in arguments) and not self.is_invariant(density):
                    return mir.TargetIncrement(density.map_operands(vectorize))
            case mir.Assign(name, value, indices) if (
                value.type[:2] == mir.REAL[:2]
                and self.is_loop_index(indices[-1:])
                and all(map(self.is_invariant, indices[:-1]))
                and not self.dependence.is_varying(indices)
            ):
                vector = self.vectorize_real(value)
                if vector.type.is_scalar:
                    offset = mir.create_call("Minus__", mir.INT, self.loop.upper, self.loop.lower)
                    size = mir.create_call("Plus__", mir.INT, offset, mir.create_int(1))
                    vector = mir.create_call("rep_vector", mir.VECTOR, vector, size)
                return mir.Assign(
                    name,
                    self.convert_to_declared_type(vector, name),
                    [*indices[:-1], self.vectorize_index(indices[-1])],
                )
        raise _NotVectorizableError

    def convert_to_declared_type(self, vector: Expression, name: str) -> Expression:
        match self.dependence.declared_types.get(name):
            case mir.SizedType("SVector") | mir.SizedType("SArray", _, "SVector"):
                return vector
            case mir.SizedType("SRowVector" | "SMatrix"):
                return mir.create_call("Transpose__", mir.Type(Leaf.ROW_VECTOR), vector)
            case mir.SizedType("SArray", _, "SReal"):
                return mir.create_call("to_array_1d", mir.Type(Leaf.REAL, array_rank=1), vector)
        raise _NotVectorizableError

    def vectorize_real(self, expression: Expression) -> Expression:
        """Return the expression itself if it is invariant, and otherwise a vector."""
        result = self.vectorize_scalar(expression)
        if result.type.is_scalar or result.type[:2] == mir.VECTOR[:2]:
            return result
        return mir.create_call("to_vector", mir.VECTOR, result)

    def vectorize_scalar(self, expression: Expression) -> Expression:
        """Return the expression itself if it is invariant, and otherwise a container of its value in each iteration."""
        if not expression.type.is_scalar:
            raise _NotVectorizableError
        if self.is_invariant(expression):
            return expression
        match expression:
            case Indexed():
                return self.vectorize_element(expression)
            case Call(name, arguments, mir.Type(Leaf.REAL, is_promoted=False), mir.Library.STAN) if (
                name in _ELEMENTWISE_FUNCTIONS or name in _VECTOR_OPERATORS
            ):
                operands = list(map(self.vectorize_real, arguments))
                has_scalar_factor = operands[-1].type.is_scalar or (
                    name == "Times__" and operands[0].type.is_scalar
                )
                return mir.create_call(
                    name if has_scalar_factor else _VECTOR_OPERATORS.get(name, name), mir.VECTOR, *operands
                )
        raise _NotVectorizableError

    def vectorize_element(self, element: Indexed) -> Expression:
        base, indices = element.base, list(element.indices)
        if not isinstance(base, Variable) or (
            base.name in self.assigned_names and not self.is_loop_index(indices)
        ):
            raise _NotVectorizableError
        varying_axes = [axis for axis, index in enumerate(indices) if not self.is_invariant(index)]
        if len(varying_axes) != 1 or self.dependence.is_varying(indices):
            raise _NotVectorizableError
        (axis,), (leaf, array_rank, *_) = varying_axes, base.type
        indices[axis] = self.vectorize_index(indices[axis])
        if axis < array_rank:
            result_type = mir.Type(Leaf.INT if leaf == Leaf.INT else Leaf.REAL, array_rank=1)
        elif leaf == Leaf.MATRIX:
            result_type = mir.Type(Leaf.VECTOR if axis == array_rank else Leaf.ROW_VECTOR)
        else:
            result_type = mir.Type(leaf)
        return Indexed(base, indices, result_type._replace(is_data=base.type.is_data))

    def vectorize_index(self, index: Expression) -> Expression:
        bounds = self.loop.expressions
        match index:
            case Call("IndexSingle", [Variable(self.loop.name)]):
                return Call("IndexBetween", bounds, mir.NO_TYPE)
            case Call(
                "IndexSingle", [Call("Plus__" | "Minus__" as operator, [Variable(self.loop.name), offset])]
            ) if self.is_invariant(offset):
                return Call(
                    "IndexBetween",
                    [mir.create_call(operator, mir.INT, bound, offset) for bound in bounds],
                    mir.NO_TYPE,
                )
            case Call("IndexSingle", [Indexed() as element]):
                return Call("IndexMulti", [self.vectorize_element(element)], mir.NO_TYPE)
        raise _NotVectorizableError
