"""Programs that declare their own vector of weights."""

from dataclasses import dataclass

from bbstan.analysis.refusals import format_names
from bbstan.errors import WeightingError
from bbstan.frontend import Program, Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import choose_prefix
from bbstan.frontend.rewriting import build_expression, create_type_spec
from bbstan.frontend.types import REAL_ARRAY, ROW_VECTOR
from bbstan.transforms.weighting.inputs import WeightInput, declare_weights

_FUNCTIONS_WITH_DATA_ARGUMENTS = (
    "to_int",
    "map_rect",
    "integrate_",
    "algebra_solver",
    "solve_",
    "ode_",
    "dae",
)


@dataclass(frozen=True)
class DeclaredWeights:
    """A data vector by which a program weights its own rows."""

    program: Program
    declaration: ast.Declare
    can_be_parameter: bool
    """False if Stan needs it to be data. The program must then be loaded again for each vector of weights."""
    multiplies: bool = False
    """True if its values in the data are kept, and multiplied by the new weights."""

    @property
    def size(self) -> ast.Expr:
        return self.declaration.symbol.shape[0]

    def build_program(self, weight_input: WeightInput) -> Source:
        """Return the program with new weights wherever the model block reads the declared ones."""
        symbol, prefix, builder = (
            self.declaration.symbol,
            choose_prefix(self.program),
            ProgramBuilder(self.program),
        )
        weights = declare_weights(builder, weight_input, f"{prefix}weight", self.size)
        if self.multiplies:
            weights = build_expression("to_vector($declared) .* $w", declared=symbol, w=weights)
        if symbol.type == ROW_VECTOR:
            weights = ast.Transpose(weights)
        elif symbol.type == REAL_ARRAY:
            weights = ast.Call("to_array_1d", (weights,))
        declarations = []
        if not isinstance(weights, ast.Name):
            declarations.append(
                ast.Declare(create_type_spec(symbol.type, [self.size]), f"{prefix}own", weights)
            )
            weights = ast.Name(declarations[0].name)
        builder.rewrite_nodes(
            lambda _, node: weights if isinstance(node, ast.Name) and node.symbol is symbol else node, "model"
        )
        builder.prepend_statements("model", declarations)
        return builder.to_source()


def find_declared_weights(program: Program, name: str) -> DeclaredWeights:
    """Check that the data vector `name` can serve as the weights."""
    vectors = {
        declaration.name: declaration
        for declaration in program.get_declarations("data")
        if declaration.symbol.type.rank == 1 and declaration.type_spec.element_kind in ("int", "real")
    }
    if name not in vectors:
        advice = (
            f"Choose among {format_names(vectors)}."
            if vectors
            else f"Declare it there, as `vector[N] {name};`."
        )
        raise WeightingError(
            f"The weight variable `{name}` is not a vector or one-dimensional array in the data block of "
            f"{program.source.name}. {advice}"
        )
    declaration = vectors[name]
    reading_blocks = {
        block
        for block, statements in program.block_bodies.items()
        if any(declaration.symbol in item.symbols for item in statements)
    }
    if not reading_blocks:
        raise WeightingError(
            f"{program.locate_node(declaration)}: the program declares `{name}` but never uses it. Multiply "
            "each row's term of the likelihood by its weight, or leave out `weight_variable`."
        )
    is_real_in_model = (
        reading_blocks - {"generated quantities"} == {"model"}
        and declaration.type_spec.element_kind == "real"
    )
    calls = [
        node
        for node in program.iter_nodes("model")
        if isinstance(node, ast.Call) and declaration.symbol in node.symbols
    ]
    return DeclaredWeights(program, declaration, is_real_in_model and not any(map(_may_require_data, calls)))


def _may_require_data(call: ast.Call) -> bool:
    has_data_argument = any(
        argument.is_data for overload in call.overloads for argument in overload.arguments
    )
    return has_data_argument or call.function.startswith(_FUNCTIONS_WITH_DATA_ARGUMENTS)
