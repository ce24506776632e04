"""Inlining of user-defined functions, and a distinct name for every local variable.

Each argument is evaluated once, before the body. A call that runs conditionally, in `?:`, `&&`, `||` or the condition
of a `while`, keeps that condition. Only recursive functions and the callbacks of solvers remain as functions.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Expression, Leaf, Library, Statement, Variable
from bbstan.engines.embedded.passes import jumps
from bbstan.engines.embedded.passes.dependence import is_shape_query
from bbstan.engines.embedded.passes.substitutes import find_substitute
from bbstan.engines.protocol import UnsupportedProgramError
from bbstan.frontend.signatures import ELEMENTWISE_FUNCTIONS, REDUCE_SUM_FUNCTIONS, normalize_density_name

_ELEMENTWISE_OPERATORS = ("Plus__", "Minus__", "PMinus__", "EltTimes__", "EltDivide__", "EltPow__")
MAX_INLINED_CALLS = 5000
"""Nested calls multiply, so a short program could otherwise expand without limit."""


def inline_functions(program: mir.Program, substitutes_generators: bool) -> None:
    """Replace the program's procedures with ones that have no jumps and no calls of non-recursive functions."""
    inliner = _Inliner(program, substitutes_generators)
    for section in program.sections:
        jumps.eliminate_loop_jumps(section, is_interpreted=section is program.transformed_data)
        section[:] = inliner.convert_section(section)
        if section is program.transformed_data:
            inliner.global_names = {node.name for node in section if isinstance(node, mir.Declare)}
    for sized_type in program.data_types.values():
        for node in mir.list_subexpressions(sized_type.sizes):
            if isinstance(node, mir.Call) and node.library == Library.USER:
                inliner.retain_function(node.name)
    # Converting one function can retain others, which extends the list.
    program.functions = [inliner.convert_function(function) for function in inliner.retained_functions]


@dataclass(slots=True)
class _Frame:
    """The context of the section or the inlined call that is being converted."""

    variables: dict[str, Expression | str]
    """What each name in scope stands for: the caller's expression for an argument, or a local's new name."""
    drops_constants: bool = True
    """False inside a density that was called as `_lpdf`, where `_lupdf` means `_lpdf`."""
    is_data: bool = False
    """True inside a call whose arguments are all data. Its locals are then data too."""

    def enter_scope(self) -> "_Frame":
        return _Frame(dict(self.variables), self.drops_constants, self.is_data)


class _Inliner:
    def __init__(self, program: mir.Program, substitutes_generators: bool) -> None:
        self.substitutes_generators = substitutes_generators
        self.overloads: dict[str, list[mir.Function]] = defaultdict(list)
        for function in program.functions:
            if function.body:  # otherwise it is a forward declaration, or does nothing
                self.overloads[function.name].append(function)
        self.retained_functions: list[mir.Function] = []
        self.single_exit_bodies: dict[mir.Function, list[Statement]] = {}
        self.global_names: set[str] = set()
        self.used_names: set[str] = set()
        self.call_count = self.name_count = 0

    @cached_property
    def recursive_functions(self) -> set[mir.Function]:
        callees = {
            function: {
                callee
                for call in _list_user_calls(function)
                if (callee := self.resolve_overload(call.name, call.arguments))
            }
            for overloads in self.overloads.values()
            for function in overloads
        }
        recursive = set()
        for function, direct_callees in callees.items():
            reachable = list(direct_callees)
            for callee in reachable:
                reachable += callees[callee].difference(reachable)
            if function in reachable:
                recursive.add(function)
        return recursive

    def resolve_overload(self, name: str, arguments: Sequence[Expression]) -> mir.Function | None:
        """stanc has already promoted the arguments, so their types match one overload exactly."""
        signature = [argument.type[:2] for argument in arguments]
        overloads = self.overloads.get(name, ())
        return next((f for f in overloads if [formal[:2] for formal in f.argument_types] == signature), None)

    def retain_function(self, name: str) -> None:
        self.retained_functions += [
            f for f in self.overloads.get(name, ()) if f not in self.retained_functions
        ]

    def get_single_exit_body(self, function: mir.Function) -> list[Statement]:
        if function not in self.single_exit_bodies:
            self.single_exit_bodies[function] = jumps.convert_to_single_exit(function.body)
        return self.single_exit_bodies[function]

    def create_name(self, name: str) -> str:
        """stanli keeps one table of variables for a whole section, so two locals must not share a name."""
        if name in self.used_names:
            self.name_count += 1
            name = f"{name.removesuffix('__')}_{self.name_count}__"
        self.used_names.add(name)
        return name

    def create_temporary(self, name: str, value_type: mir.Type, output: list[Statement]) -> Variable:
        variable = mir.create_variable(self.create_name(name), value_type)
        output.append(mir.declare_variable(variable))
        return variable

    def convert_section(self, section: list[Statement]) -> list[Statement]:
        """Top-level variables keep their names, which the data and the outputs use."""
        top_level_names = {statement.name for statement in section if isinstance(statement, mir.Declare)}
        self.used_names = self.global_names | top_level_names
        output: list[Statement] = []
        frame = _Frame({})
        for statement in section:
            if isinstance(statement, mir.Declare):
                self.used_names.discard(statement.name)
            self.convert_statement(statement, frame, output)
        return output

    def convert_function(self, function: mir.Function) -> mir.Function:
        self.used_names = self.global_names | set(function.argument_names)
        return replace(function, body=self.convert_body(self.get_single_exit_body(function), _Frame({})))

    def convert_body(self, statements: list[Statement], frame: _Frame) -> list[Statement]:
        output: list[Statement] = []
        frame = frame.enter_scope()
        for statement in statements:
            self.convert_statement(statement, frame, output)
        return output

    def convert_statement(self, statement: Statement, frame: _Frame, output: list[Statement]) -> None:
        """Append the converted statement to `output`, after the bodies of the functions that it calls."""
        convert = partial(self.convert_expression, frame, output)
        match statement:
            case mir.Assign(name):
                assignment = statement.map_expressions(convert)
                assignment.name = str(frame.variables.get(name, name))
                output.append(assignment)
            case mir.Declare(name):
                declaration = statement.map_expressions(convert)
                declaration.name = frame.variables[name] = self.create_name(name)
                declaration.is_data |= frame.is_data
                output.append(declaration)
            case mir.Block(body):
                output.append(mir.Block(self.convert_body(body, frame)))
            case mir.If(condition, then_body, else_body):
                bodies = self.convert_body(then_body, frame), self.convert_body(else_body, frame)
                condition = convert(condition)
                # stanli refuses a runtime branch with no effect, such as one that only printed.
                if any(bodies) or any(map(mir.is_stateful, mir.list_subexpressions([condition]))):
                    output.append(mir.If(condition, *bodies))
            case mir.For():
                self.convert_for(statement, frame, output)
            case mir.While():
                self.convert_while(statement, frame, output)
            case mir.CallStatement("FnPrint"):
                # It would print with every gradient, and at loading it would deadlock `library._call_with_stack`.
                for argument in statement.arguments:
                    if any(map(mir.is_stateful, mir.list_subexpressions([argument]))):
                        self.bind_value("printed__", convert(argument), output)
            case mir.CallStatement(name, arguments, is_user_defined=True):
                if function := self.resolve_overload(name, arguments):
                    if function in self.recursive_functions:
                        raise UnsupportedProgramError(f"the void function {name} is recursive")
                    call = mir.Call(name, list(map(convert, arguments)), mir.NO_TYPE)
                    self.inline_call(function, call, frame, output)
            case _:
                output.append(statement.map_expressions(convert))

    def convert_for(self, loop: mir.For, frame: _Frame, output: list[Statement]) -> None:
        lower = self.convert_expression(frame, output, loop.lower)
        statement_count = len(output)
        upper = self.convert_expression(frame, output, loop.upper)
        # Stan evaluates the upper bound before every iteration, but the inlined body runs once.
        if len(output) > statement_count and (
            any(map(mir.is_stateful, mir.list_subexpressions([loop.upper])))
            or mir.get_variable_names([loop.upper]) & mir.get_assigned_names(loop.body)
        ):
            raise UnsupportedProgramError(
                "the upper bound of a `for` loop calls a function and can change between iterations"
            )
        frame = frame.enter_scope()
        name = frame.variables[loop.name] = self.create_name(loop.name)
        output.append(mir.For(name, lower, upper, self.convert_body(loop.body, frame)))

    def convert_while(self, loop: mir.While, frame: _Frame, output: list[Statement]) -> None:
        prelude: list[Statement] = []
        condition, body = (
            self.convert_expression(frame, prelude, loop.condition),
            self.convert_body(loop.body, frame),
        )
        if prelude:
            is_running = self.bind_value("running__", mir.create_int(1), output)
            stop: list[Statement] = [mir.Assign(is_running.name, mir.create_int(0))]
            condition, body = is_running, [*prelude, mir.If(condition, body, stop)]
        output.append(mir.While(condition, body))

    def bind_value(self, name: str, value: Expression, output: list[Statement]) -> Variable:
        variable = self.create_temporary(name, value.type, output)
        output.append(mir.Assign(variable.name, value))
        return variable

    def convert_expression(
        self, frame: _Frame, output: list[Statement], expression: Expression
    ) -> Expression:
        if isinstance(expression, Variable):
            return self.convert_variable(expression, frame)
        if isinstance(expression, mir.Literal | mir.UnknownExpression):
            return expression
        if isinstance(expression, mir.Call) and expression.name in REDUCE_SUM_FUNCTIONS:
            expression = self.expand_reduce_sum(expression)
        if isinstance(expression, mir.Ternary | mir.Logical):
            converted = self.convert_conditional(expression, frame, output)
        else:
            converted = expression.map_operands(partial(self.convert_expression, frame, output))
        if frame.is_data and converted.type.leaf != Leaf.UNKNOWN:
            converted.type = converted.type._replace(is_data=True)
        return self.convert_call(converted, frame, output) if isinstance(converted, mir.Call) else converted

    def expand_reduce_sum(self, call: mir.Call) -> Expression:
        """Return one call of the partial sum on the whole array, or `call` itself if that cannot be inlined.

        stanli's own `reduce_sum` does not find a partial sum that is named with `_lupdf` or `_lupmf`.
        """
        partial_sum, sliced, _grain_size, *shared = call.arguments
        assert isinstance(partial_sum, Variable)
        name, size = normalize_density_name(partial_sum.name), mir.Call("size", [sliced], mir.INT)
        arguments = [sliced, mir.create_int(1), size, *shared]
        function = self.resolve_overload(name, arguments)
        if (
            not function
            or function in self.recursive_functions
            or any(map(mir.is_stateful, mir.list_subexpressions([sliced])))
        ):
            return call
        total = mir.Call(name, arguments, call.type, Library.USER, drops_constants=name != partial_sum.name)
        is_empty = mir.create_call("Equals__", mir.INT, size, mir.create_int(0))
        return mir.Ternary(is_empty, mir.Literal(0.0, mir.REAL._replace(is_data=True)), total, call.type)

    def convert_variable(self, variable: Variable, frame: _Frame) -> Expression:
        binding = frame.variables.get(variable.name)
        if binding is None:
            if variable.type.leaf == Leaf.UNKNOWN:  # a function that is passed to a solver
                self.retain_function(variable.name)
            return variable
        is_data = frame.is_data if isinstance(binding, str) else binding.type.is_data
        use_type = variable.type._replace(is_data=True) if is_data else variable.type
        return Variable(binding, use_type) if isinstance(binding, str) else replace(binding, type=use_type)  # type: ignore[type-var]

    def convert_conditional(
        self, expression: mir.Ternary | mir.Logical, frame: _Frame, output: list[Statement]
    ) -> Expression:
        """The operands after the first are evaluated conditionally, so their calls go inside an `if`."""
        first, *others = expression.operands
        condition = self.convert_expression(frame, output, first)
        preludes: list[list[Statement]] = [[] for _ in others]
        values = [
            self.convert_expression(frame, prelude, other)
            for prelude, other in zip(preludes, others, strict=True)
        ]
        if not any(preludes):
            operands = iter([condition, *values])
            return expression.map_operands(lambda _: next(operands))
        if isinstance(expression, mir.Logical):
            values = [mir.create_call("NEquals__", mir.INT, values[0], mir.create_int(0))]
            short_circuit_index = int(expression.operator == "&&")
            values.insert(short_circuit_index, mir.create_int(1 - short_circuit_index))
            preludes.insert(short_circuit_index, [])
        value_type = values[0].type._replace(is_data=frame.is_data or expression.type.is_data)
        result = self.create_temporary("selected__", value_type, output)
        then_body, else_body = (
            [*prelude, mir.Assign(result.name, value)]
            for prelude, value in zip(preludes, values, strict=True)
        )
        output.append(mir.If(condition, then_body, else_body))
        return _create_reference(result, expression.type)

    def convert_call(self, call: mir.Call, frame: _Frame, output: list[Statement]) -> Expression:
        call.drops_constants &= frame.drops_constants
        if call.library == Library.USER:
            function = self.resolve_overload(call.name, call.arguments)
            if function is None or function in self.recursive_functions:
                self.retain_function(call.name)
                return call
        elif is_shape_query(call) and _changes_shape(call.arguments[0]):
            # stanli infers the size of an expression without evaluating it, and is wrong for a matrix product.
            return replace(call, arguments=[self.bind_value("measured__", call.arguments[0], output)])
        elif call.name == "eval":  # a hint to stanc's C++ back end
            return call.arguments[0]
        elif call.name.endswith("_rng") and not self.substitutes_generators:
            return call
        elif substitute := find_substitute(call):
            function, call = substitute
        else:
            return call
        return _create_reference(self.inline_call(function, call, frame, output), call.type)

    def inline_call(
        self, function: mir.Function, call: mir.Call, caller: _Frame, output: list[Statement]
    ) -> Variable:
        """Append the function's body to `output`, and return the variable that then holds its result."""
        self.call_count += 1
        if self.call_count > MAX_INLINED_CALLS:
            raise UnsupportedProgramError(f"inlining its functions takes over {MAX_INLINED_CALLS} calls")
        is_density = function.name.endswith(("_lpdf", "_lpmf"))
        is_data = not mir.is_stateful(call) and all(argument.type.is_data for argument in call.arguments)
        frame = _Frame({}, call.drops_constants if is_density else caller.drops_constants, is_data)
        body: list[Statement] = []
        for name, argument in zip(function.argument_names, call.arguments, strict=True):
            # A function cannot assign to its arguments or its caller's variables, so a plain read needs no copy.
            needs_copy = argument.type.is_promoted or not _is_plain_read(argument)
            frame.variables[name] = self.bind_value(name, argument, body) if needs_copy else argument
        body += self.convert_body(self.get_single_exit_body(function), frame)
        result = Variable("", mir.NO_TYPE)
        if body and isinstance(last := body[-1], mir.Return) and last.value:
            result_type = last.value.type._replace(is_data=is_data or call.type.is_data)
            result = self.create_temporary(f"{function.name}_result__", result_type, output)
            body[-1] = mir.Assign(result.name, last.value)
        elif call.type != mir.NO_TYPE:  # every path rejects
            result = self.create_temporary(f"{function.name}_result__", call.type, output)
        output.append(mir.Block(body))
        return result


def _list_user_calls(function: mir.Function) -> list[mir.Call | mir.CallStatement]:
    statements, expressions = mir.list_statements(function.body), mir.list_expressions(function.body)
    return [
        *(node for node in statements if isinstance(node, mir.CallStatement) and node.is_user_defined),
        *(node for node in expressions if isinstance(node, mir.Call) and node.library == Library.USER),
    ]


def _changes_shape(expression: Expression) -> bool:
    """Return True if it computes a container by more than indexing and elementwise operations."""
    if isinstance(expression, mir.Indexed):
        return _changes_shape(expression.base)
    containers = [operand for operand in expression.operands if not operand.type.is_scalar]
    if isinstance(expression, mir.Call) and not expression.type.is_scalar:
        is_scaling = expression.name in ("Times__", "Divide__") and len(containers) == 1
        if not (
            is_scaling
            or expression.name in _ELEMENTWISE_OPERATORS
            or expression.name in ELEMENTWISE_FUNCTIONS
        ):
            return True
    return any(map(_changes_shape, containers))


def _is_plain_read(argument: Expression) -> bool:
    """Return True for a variable, or for one of its scalar elements at indices that are variables or literals."""
    match argument:
        case mir.Indexed(Variable(), indices) if argument.type.is_scalar:
            return all(
                isinstance(node, Variable | mir.Literal) for index in indices for node in index.operands
            )
    return isinstance(argument, Variable)


def _create_reference(variable: Variable, use_type: mir.Type) -> Variable:
    """Return a reference to `variable`, promoted if the expression that it replaces was."""
    return Variable(
        variable.name,
        use_type._replace(is_data=variable.type.is_data) if use_type.is_promoted else variable.type,
    )
