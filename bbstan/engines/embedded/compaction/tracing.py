"""Runs the sections of a program once with symbolic parameters, after translating their MIR to Python.

The translation, unlike an interpreter of the tree, takes under a microsecond for each operation.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.compaction import branching, densities, generators, library, multivariate
from bbstan.engines.embedded.compaction.graph import Graph, NotCompactableError
from bbstan.engines.embedded.mir import Call, Expression, Leaf, Statement
from bbstan.engines.embedded.passes.dependence import Dependence, has_mutable_upper_bound

TRACE_ERRORS = (
    NotCompactableError,
    ArithmeticError,
    IndexError,
    TypeError,
    ValueError,
    SyntaxError,
    RecursionError,
)
"""Stan would give an error, an infinity or NaN. `TypeError` is the order of a `Node`, and the last two deep nesting."""

_ARITHMETIC = {
    **dict.fromkeys(["Plus__", "add"], ("+", "add")),
    **dict.fromkeys(["Minus__", "subtract"], ("-", "sub")),
    **dict.fromkeys(["Times__", "EltTimes__"], ("*", "mul")),
    **dict.fromkeys(["Divide__", "EltDivide__"], ("/", "truediv")),
}
"""Python's operator for scalars, and its name in `operator`."""
_COMPARISONS = {
    "Less__": "<",
    "Leq__": "<=",
    "Greater__": ">",
    "Geq__": ">=",
    "Equals__": "==",
    "NEquals__": "!=",
}
_TEMPLATES = {
    ("PNot__", 1): "(0 if {0} else 1)",
    ("PPlus__", 1): "{0}",
    ("IntDivide__", 2): "divide_integers({0}, {1})",
    ("Modulo__", 2): "(lambda a, b: a - b * divide_integers(a, b))({0}, {1})",
    ("pi", 0): "math.pi",
    ("negative_infinity", 0): "(-math.inf)",
    ("FnNegInf", 0): "(-math.inf)",
    ("IndexSingle", 1): "{0}",
    ("IndexMulti", 1): "{0}",
    ("IndexAll", 0): "slice(1, None)",
    ("IndexUpfrom", 1): "slice({0}, None)",
    ("IndexBetween", 2): "slice({0}, {1})",
    ("num_elements", 1): "{0}.size",
    ("FnLength", 1): "len({0})",
    ("sum", 1): "compute_sum(graph, {0})",
    ("mean", 1): "(lambda x: compute_sum(graph, x) / x.size)({0})",
    ("prod", 1): "math.prod(list_elements(graph, {0}))",
    ("dot_product", 2): "compute_dot_product(graph, {0}, {1})",
    ("dot_self", 1): "(lambda x: compute_dot_product(graph, x, x))({0})",
    ("log_sum_exp", 1): "compute_log_sum_exp(graph, {0})",
    ("softmax", 1): "compute_softmax(graph, {0})",
    ("log_softmax", 1): "compute_log_softmax(graph, {0})",
    ("cumulative_sum", 1): "to_array([*accumulate(list_elements(graph, {0}))])",
    ("diag_pre_multiply", 2): "scale_rows(graph, {0}, {1})",
    ("diag_post_multiply", 2): "scale_rows(graph, {1}, {0}.T).T",
    ("cholesky_decompose", 1): "multivariate.compute_cholesky_factor(graph, {0})",
    ("Transpose__", 1): "{0}.T",
    ("transpose", 1): "{0}.T",
    ("reverse", 1): "{0}[::-1]",
    ("row", 2): "select_elements({0}, {1})",
    ("col", 2): "select_elements({0}.T, {1})",
    ("head", 2): "select_elements({0}, np.arange({1}) + 1)",
    ("tail", 2): "select_elements({0}, slice(len({0}) - {1} + 1, None))",
    ("segment", 3): "select_elements({0}, np.arange({2}) + {1})",
    ("to_vector", 1): "{0}.ravel('F')",
    ("to_row_vector", 1): "{0}.ravel('F')",
    ("rep_vector", 2): "fill_container({0}, {1})",
    ("rep_row_vector", 2): "fill_container({0}, {1})",
    ("rep_matrix", 3): "fill_container({0}, {1}, {2})",
    ("rep_array", 2): "fill_container({0}, {1})",
    ("rep_array", 3): "fill_container({0}, {1}, {2})",
    ("rep_array", 4): "fill_container({0}, {1}, {2}, {3})",
    ("zeros_vector", 1): "fill_container(0.0, {0})",
    ("ones_vector", 1): "fill_container(1.0, {0})",
}
"""By name and number of arguments, the calls whose translation does not depend on the types."""
_SCALAR_TEMPLATES = {
    ("PMinus__", 1): "(-{0})",
    ("fma", 3): "({0} * {1} + {2})",
    ("log_sum_exp", 2): "compute_log_sum_exp(graph, {0}, {1})",
    ("log_mix", 3): "compute_log_mix(graph, {0}, {1}, {2})",
    **dict.fromkeys([("Pow__", 2), ("EltPow__", 2), ("pow", 2)], "raise_to_power(graph, {0}, {1})"),
    **{(name, 1): f"apply_unary('{name}', graph, {{0}})" for name in library.UNARY_FUNCTIONS},
}
"""The elementwise functions, as they apply to scalars."""
_LOWER_TAG, _UPPER_TAG, _SIMPLEX_TAG = 1, 2, 7
"""stanli's tags of the constraints that `FnCheck` tests."""
_VECTORS = (Leaf.VECTOR, Leaf.ROW_VECTOR)


class Tracer:
    """Holds the values of the data and the transformed data, and runs one further section on them."""

    def __init__(self, program: mir.Program, data: Mapping[str, Any], element_budget: int) -> None:
        self.graph = Graph(element_budget + sum(np.size(data[name]) for name in program.data_types))
        self.step_count = 0
        """The number of expressions that the last section evaluated."""
        self.values: dict[str, Any] = {
            name: np.asarray(data[name]).astype(object)[()] for name in program.data_types
        }
        self.values |= {"emit_transformed_parameters__": 1, "emit_generated_quantities__": 1}
        self.run_section(_remove_data_reading(program))
        self.graph.element_count = 0

    @np.errstate(all="ignore")
    def run_section(self, section: list[Statement], is_outputs: bool = False) -> None:
        """Add the section's operations to `graph`, and its variables to `values`."""
        translator = _OutputsTranslator(Dependence(section)) if is_outputs else _Translator()
        lines = ["def run():", " steps = 0", *translator.translate_body(section, " "), " return locals()"]
        namespace = {
            **vars(library),
            **vars(branching),
            **{f"v_{name}": value for name, value in self.values.items()},
            "accumulate": accumulate,
            "call_generator": generators.call_generator,
            "compute_density": densities.compute_density,
            "constants": translator.constants,
            "graph": self.graph,
            "math": math,
            "multivariate": multivariate,
            "operator": operator,
            "partial": partial,
        }
        exec(
            "\n".join(lines), namespace
        )  # The text holds only templates, numbers and identifiers that stanc accepted.
        variables = namespace["run"]()
        self.step_count = variables["steps"]
        self.values |= {name[2:]: value for name, value in variables.items() if name.startswith("v_")}


def _remove_data_reading(program: mir.Program) -> list[Statement]:
    """Return the transformed data without the statements that declare and fill the data variables."""

    def reads_data(statement: Statement) -> bool:
        if isinstance(statement, mir.Declare):
            return statement.name in program.data_types
        return not mir.get_assigned_names([statement]).isdisjoint(program.data_types)

    return [statement for statement in program.transformed_data if not reads_data(statement)]


class _Translator:
    def __init__(self) -> None:
        self.constants: list[Any] = []
        """The objects that the text refers to by index."""

    def add_constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"constants[{len(self.constants) - 1}]"

    def translate_body(self, statements: list[Statement], indent: str) -> list[str]:
        statements = [statement for statement in statements if not mir.only_writes_outputs(statement)]
        lines = [f"{indent}steps += {mir.count_expressions(statements)}"]
        for statement in statements:
            match statement:
                case mir.Block(body):
                    lines += self.translate_body(body, indent)
                case mir.If():
                    lines += self.translate_branch(statement, indent)
                case mir.While(condition, body):
                    lines += [
                        f"{indent}while {self.translate(condition)}:",
                        *self.translate_body(body, indent + " "),
                    ]
                case mir.For(name, lower, upper, body) if not has_mutable_upper_bound(statement):
                    lines.append(
                        f"{indent}for v_{name} in range({self.translate(lower)}, {self.translate(upper)} + 1):"
                    )
                    lines += self.translate_body(body, indent + " ")
                case _:
                    lines.append(indent + self.translate_simple_statement(statement))
        return lines

    def translate_branch(self, branch: mir.If, indent: str) -> list[str]:
        translate = self.translate_guard if _is_rejection(branch.then_body) else self.translate
        return self.translate_arms(translate(branch.condition), branch, indent)

    def translate_arms(self, condition: str, branch: mir.If, indent: str) -> list[str]:
        then_lines, else_lines = (self.translate_body(body, indent + " ") for body in branch.bodies)
        return [f"{indent}if {condition}:", *then_lines, f"{indent}else:", *else_lines]

    def translate_guard(self, condition: Expression) -> str:
        """Translate a condition that rejects the point. A bound on a `Node` becomes a check, and counts as false."""
        match condition:
            case mir.Logical("||", left, right):
                return f"({self.translate_guard(left)} or {self.translate_guard(right)})"
            case Call("Less__" | "Leq__" | "Greater__" | "Geq__" as name, arguments):
                smaller, larger = arguments if name in ("Less__", "Leq__") else arguments[::-1]
                return f"violates_order(graph, {self.translate_list([smaller, larger])}, {'eq' in name})"
        return self.translate(condition)

    def translate_simple_statement(self, statement: Statement) -> str:
        match statement:
            case mir.Declare():
                return f"v_{statement.name} = {self.translate_initial_value(statement)}"
            case mir.Assign(name, value, indices):
                variable, text = f"v_{name}", self.translate(value)
                if not indices:
                    return f"{variable} = {text if value.type.is_scalar else f'copy_container({variable}, {text})'}"
                if value.type.is_scalar:
                    return f"{variable}[{self.translate_single_indices(indices)}] = {text}"
                return f"assign_elements({variable}, {text}, {self.translate_list(indices)})"
            case mir.TargetIncrement(value):
                text = self.translate(value)
                return (
                    f"graph.terms.append({text if value.type.is_scalar else f'compute_sum(graph, {text})'})"
                )
            case mir.CallStatement("FnCheck", [value, *_], mir.Constraint(tag, bounds), name):
                if tag == _SIMPLEX_TAG:
                    return f"require_simplexes(graph, {name!r}, {self.translate(value)})"
                if tag in (_LOWER_TAG, _UPPER_TAG):
                    arguments = self.translate_list([value, *bounds])
                    return f"require_bound(graph, {name!r}, {tag == _LOWER_TAG}, {arguments})"
            case mir.CallStatement("FnValidateSize" | "FnValidateSizePositive", [*_, size]):
                return (
                    f"if {self.translate(size)} < {int(statement.name != 'FnValidateSize')}: raise ValueError"
                )
            case mir.CallStatement("check_matching_dims", [_, _, first, _, second]):
                return f"if {self.translate(first)}.shape != {self.translate(second)}.shape: raise ValueError"
            case mir.CallStatement("FnReject" | "FnFatalError") | mir.Return():
                return "raise NotCompactableError('every point is rejected')"
            case mir.Break():
                return "break"
        raise NotCompactableError(f"it has a statement of the type {type(statement).__name__}")

    def translate_initial_value(self, declaration: mir.Declare) -> str:
        sized_type, sizes = declaration.sized_type, self.translate_list(declaration.sized_type.sizes)
        if mir.is_parameter(declaration):
            return f"declare_parameter(graph, {declaration.name!r}, {self.add_constant(sized_type)}, {sizes})"
        if declaration.value:
            return self.translate(declaration.value)
        if not sized_type.base:
            return "None"
        value = str(-(2**31)) if "SInt" in (sized_type.base, sized_type.array_element) else "math.nan"
        return f"np.full(({sizes},), {value}, object)" if sizes else value

    def translate_list(self, expressions: Sequence[Expression]) -> str:
        return ", ".join(map(self.translate, expressions))

    def translate_single_indices(self, indices: Sequence[Expression]) -> str:
        """NumPy would count an index below 1 from the end, so it becomes a string, which raises `IndexError`."""
        return ", ".join(f"(i - 1 if (i := {self.translate(index)}) > 0 else '')" for index in indices)

    def translate(self, expression: Expression) -> str:
        match expression:
            case mir.Variable(name):
                return f"v_{name}"
            case mir.Literal(int(value) | float(value)) if math.isfinite(value):
                return f"({value!r})"
            case mir.Ternary(condition, if_true, if_false):
                return f"({self.translate(if_true)} if {self.translate(condition)} else {self.translate(if_false)})"
            case mir.Logical(symbol, left, right):
                keyword = "and" if symbol == "&&" else "or"
                return f"(1 if {self.translate(left)} {keyword} {self.translate(right)} else 0)"
            case mir.Indexed(base, indices):
                if all(isinstance(index, Call) and index.name == "IndexSingle" for index in indices):
                    return f"{self.translate(base)}[{self.translate_single_indices(indices) or '...'}]"
                return f"select_elements({self.translate(base)}, {self.translate_list(indices)})"
            case Call() if expression.library != mir.Library.USER and not mir.is_stateful(expression):
                texts = list(map(self.translate, expression.arguments))
                return (
                    _translate_operator(expression, texts)
                    or _translate_by_types(expression, texts)
                    or self.translate_function(expression, texts)
                )
        raise NotCompactableError(f"it has an expression of the type {type(expression).__name__}")

    def translate_function(self, call: Call, texts: list[str]) -> str:
        name, types = call.name, [argument.type for argument in call.arguments]
        if template := _TEMPLATES.get((name, len(texts))):
            return template.format(*texts)
        if template := _SCALAR_TEMPLATES.get((name, len(texts))):
            if all(argument_type.is_scalar for argument_type in types):
                return template.format(*texts)
            if not call.type.is_scalar:
                names = [f"x{index}" for index in range(len(texts))]
                return f"map_elements(lambda {', '.join(names)}: {template.format(*names)}, graph, {', '.join(texts)})"
        has_one_axis = all(t.is_scalar or _count_axes(t) == 1 for t in types)
        is_data = tuple(argument_type.is_data for argument_type in types if call.drops_constants)
        if name in ("multi_normal_lpdf", "multi_normal_cholesky_lpdf"):
            factor = texts[2] if "cholesky" in name else _TEMPLATES["cholesky_decompose", 1].format(texts[2])
            return f"multivariate.compute_normal_density(graph, {is_data}, {texts[0]}, {texts[1]}, {factor})"
        if name in densities.DENSITIES and has_one_axis:
            return f"compute_density(graph, {name!r}, {is_data}, {', '.join(texts)})"
        is_real = call.type[:2] == mir.REAL[:2] and not call.type.is_promoted
        if not (
            texts
            and is_real
            and has_one_axis
            and call.library == mir.Library.STAN
            and not name.endswith("__")
        ):
            raise NotCompactableError(f"it calls {name}")
        if call.drops_constants:
            name = name.replace("_lpdf", "_lupdf").replace("_lpmf", "_lupmf")
        types = [mir.Type(t.leaf, t.array_rank, t.is_data and call.drops_constants) for t in types]
        return f"call_function(graph, {name!r}, {self.add_constant(tuple(types))}, {', '.join(texts)})"


class _OutputsTranslator(_Translator):
    """Also translates random numbers, and conditions and indices that depend on them or on a parameter."""

    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self.is_varying = dependence.is_varying
        self.branch_locals: set[str] | None = None
        """The variables that the innermost varying branch declares, or None outside such branches."""

    def translate_branch(self, branch: mir.If, indent: str) -> list[str]:
        condition = self.translate(branch.condition)
        if not self.is_varying([branch.condition]):
            return self.translate_arms(condition, branch, indent)
        outer_locals, self.branch_locals = self.branch_locals, set()
        arms = self.translate_arms("is_first", branch, indent + " ")
        self.branch_locals = outer_locals
        return [f"{indent}for is_first in iterate_arms(graph, {condition}):", *arms]

    def translate_simple_statement(self, statement: Statement) -> str:
        match statement:
            case mir.Declare(name) if self.branch_locals is not None:
                self.branch_locals.add(name)
            case mir.Assign(name, value, indices):
                is_merged = self.branch_locals is not None and name not in self.branch_locals
                if indices and (is_merged or self.is_varying(indices)):
                    return f"write_elements(graph, v_{name}, {self.translate_list([value, *indices])})"
                if is_merged:
                    text = self.translate(value)
                    text = text if value.type.is_scalar else f"copy_container(v_{name}, {text})"
                    return f"v_{name} = merge_value(graph, {text}, v_{name})"
            case mir.CallStatement("FnReject" | "FnFatalError"):
                return "reject_point(graph)"
            case mir.Break():
                raise NotCompactableError("it has a break statement")
        return super().translate_simple_statement(statement)

    def translate(self, expression: Expression) -> str:
        template, operands = self.select_template(expression), expression.operands
        return template.format(*map(self.translate, operands)) if template else super().translate(expression)

    def select_template(self, expression: Expression) -> str | None:
        """Return the translation, with a field for each operand, or None if it is the same as in a density."""
        fields = ", ".join(["{}"] * len(expression.operands))
        match expression:
            case Call(name, [argument]) if name in branching.DOMAIN_ERRORS:
                function = f"partial(apply_checked_unary, {name!r}, graph)"
                return (
                    f"{function}({{}})"
                    if argument.type.is_scalar
                    else f"map_elements({function}, graph, {{}})"
                )
            case _ if not self.is_varying([expression]):
                return None
            case Call(name, library=mir.Library.STAN | mir.Library.INTERNAL) if name in generators.GENERATORS:
                return f"call_generator(graph, {name!r}, {fields})"
            case Call(name) if name in _COMPARISONS:
                return f"compare_values(graph, {_COMPARISONS[name]!r}, {fields})"
            case Call("PNot__"):
                return "compare_values(graph, '==', {}, 0)"
            case mir.Ternary():
                return "evaluate_ternary(graph, {}, lambda: {}, lambda: {})"
            case mir.Logical("&&"):
                return "evaluate_ternary(graph, {}, lambda: compare_values(graph, '!=', {}, 0), lambda: 0)"
            case mir.Logical("||"):
                return "evaluate_ternary(graph, {}, lambda: 1, lambda: compare_values(graph, '!=', {}, 0))"
            case mir.Indexed(_, indices) if self.is_varying(indices):
                return f"read_elements(graph, {fields})"
        return None


def _is_rejection(body: list[Statement]) -> bool:
    """Return True for a `reject`, and for the increment that stanc writes outside the bounds of a truncation."""
    match body:
        case [mir.Block(nested)]:
            return _is_rejection(nested)
        case [mir.CallStatement("FnReject") | mir.TargetIncrement(Call("FnNegInf" | "negative_infinity"))]:
            return True
    return False


def _count_axes(value_type: mir.Type) -> int:
    return value_type.array_rank + mir.LEAF_RANKS.get(value_type.leaf, 0)


def _translate_operator(call: Call, texts: list[str]) -> str | None:
    if call.name in _COMPARISONS:
        left, right = (
            text if argument.type.leaf == Leaf.INT else f"require_constant({text})"
            for argument, text in zip(call.arguments, texts, strict=True)
        )
        return f"(1 if {left} {_COMPARISONS[call.name]} {right} else 0)"
    if call.name not in _ARITHMETIC:
        return None
    (symbol, function), (left, right) = _ARITHMETIC[call.name], texts
    left_type, right_type = (argument.type for argument in call.arguments)
    if left_type.is_scalar and right_type.is_scalar:
        is_integer_division = symbol == "/" and left_type.leaf == right_type.leaf == Leaf.INT
        return f"divide_integers({left}, {right})" if is_integer_division else f"({left} {symbol} {right})"
    if call.name == "Times__" and not (left_type.is_scalar or right_type.is_scalar):
        if call.type.is_scalar:
            return f"compute_dot_product(graph, {left}, {right})"
        if left_type.leaf == Leaf.VECTOR:
            return f"multiply_matrices(graph, {left}[:, None], {right}[None])"
        return f"multiply_matrices(graph, {left}, {right})"
    if (call.name == "Divide__" and not right_type.is_scalar) or call.type.leaf == Leaf.INT:
        raise NotCompactableError("it divides by a matrix, or computes with integer arrays")
    return f"map_elements(operator.{function}, graph, {left}, {right})"


def _translate_by_types(call: Call, texts: list[str]) -> str | None:
    """Translate the functions that treat matrices, vectors and arrays differently."""
    first_type = call.arguments[0].type if texts else mir.NO_TYPE
    is_matrix = first_type[:2] == (Leaf.MATRIX, 0)
    match call.name, texts:
        case "FnMakeArray" | "FnMakeRowVec", [_, *_]:
            return f"np.stack([{', '.join(f'to_array({text})' for text in texts)}])"
        case "size", [value]:
            return f"len({value})" if first_type.array_rank else f"np.size({value})"
        case "rows" | "cols", [value]:
            if is_matrix:
                return f"{value}.shape[{int(call.name == 'cols')}]"
            return f"len({value})" if (call.name == "rows") == (first_type.leaf == Leaf.VECTOR) else "1"
        case "dims", [value]:
            return f"to_array(np.shape({value}))"
        case "min" | "max", _ if all(argument.type.leaf == Leaf.INT for argument in call.arguments):
            return f"find_integer_extreme(graph, {call.name!r}, {', '.join(texts)})"
        case "to_array_1d", [value] if is_matrix or first_type.leaf != Leaf.MATRIX:
            return f"{value}.ravel('{'F' if is_matrix else 'C'}')"
        case "append_row" | "append_col", _ if call.type.leaf in _VECTORS:
            return f"np.concatenate([{', '.join(f'to_array({text}).ravel()' for text in texts)}])"
        case "rep_matrix", [value, count]:
            return f"fill_container({value}, {count}){'.T' if first_type.leaf == Leaf.VECTOR else ''}"
    return None
