"""The constructs that often create several modes: mixtures, many-to-one functions, heavy tails and curves."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from bbstan.analysis.use_def import find_defined_symbols
from bbstan.frontend import Program, ast
from bbstan.frontend.program import DENSITY_BLOCKS
from bbstan.frontend.signatures import SIZE_FUNCTIONS, split_names

_MANY_TO_ONE_FUNCTIONS = {"sin", "cos", "tan", "abs", "fabs", "fmin", "fmax", "fmod", "step", "hmm_marginal"}
_HEAVY_TAILED_FAMILIES = ("cauchy", "student_t", "multi_student_t")
"""Under these, each cluster of the data can have its own mode."""
_EXPONENTIAL_TAILED_FAMILIES = ("double_exponential", "skew_double_exponential", "logistic")
"""These are log-concave, but a larger scale lets them treat a distant group as noise."""
_LIGHT_TAILED_FAMILIES = ("normal", "lognormal", "multi_normal")
_CURVED_FUNCTIONS = split_names(
    "exp exp2 expm1 pow inv inv_logit inv_cloglog Phi Phi_approx tanh sin cos atan"
)
_SOLVER_PREFIXES = ("ode_", "dae", "integrate_", "algebra_solver", "solve_")


def has_multimodal_syntax(program: Program) -> bool:
    """Return True if the program's density has any of these constructs."""
    nodes = list(program.iter_nodes(*DENSITY_BLOCKS))
    constants = _find_constant_symbols(program, nodes, _find_sources(nodes))
    return any(
        list_mixture_terms(node)
        or _is_many_to_one(node, constants)
        or _is_likelihood(node, _HEAVY_TAILED_FAMILIES, constants)
        for node in nodes
    )


def has_robust_likelihood(program: Program) -> bool:
    """Return True if the density can treat distant data as noise, by its tails or by a mixture of normals."""
    nodes = list(program.iter_nodes(*DENSITY_BLOCKS))
    constants = _find_constant_symbols(program, nodes, _find_sources(nodes))
    has_mixture = any(map(list_mixture_terms, nodes))
    families = (
        _HEAVY_TAILED_FAMILIES
        + _EXPONENTIAL_TAILED_FAMILIES
        + (_LIGHT_TAILED_FAMILIES if has_mixture else ())
    )
    return any(_is_likelihood(node, families, constants) for node in nodes)


def has_nonlinear_predictor(program: Program) -> bool:
    """Return True if the density applies a curved function to parameters combined with an array of data.

    Such a curve can be flat near the origin, as `exp(-exp(b) * days)` is. The link inside `poisson_log` does not count.
    """
    nodes = list(program.iter_nodes(*DENSITY_BLOCKS))
    sources = _find_sources(nodes)
    constants = _find_constant_symbols(program, nodes, sources)
    declarations = program.get_declarations("data", "transformed data")
    data_readers = {declaration.symbol for declaration in declarations if declaration.type_spec.shape}
    while new := {symbol for symbol in sources.keys() - data_readers if sources[symbol] & data_readers}:
        data_readers |= new
    symbol_sets = (
        _find_value_symbols(operand) for node in nodes for operand in _list_curved_operands(node, constants)
    )
    return any(symbols & data_readers and not symbols <= constants for symbols in symbol_sets)


def _list_curved_operands(node: ast.Node, constants: Set[ast.Symbol]) -> Sequence[ast.Node]:
    match node:
        case ast.Binary("/" | "./", _, denominator):
            return [denominator]
        case ast.Binary("^" | ".^", _, exponent) if not exponent.symbols <= constants:
            return [node]
        case ast.Call(function) if function in _CURVED_FUNCTIONS:
            return [node]
    return []


def find_solver_calls(program: Program) -> list[ast.Call]:
    """Return the log density's calls of a function that is named like a solver or an integrator."""
    calls = (node for node in program.iter_nodes(*DENSITY_BLOCKS) if isinstance(node, ast.Call))
    return [call for call in calls if call.function.startswith(_SOLVER_PREFIXES)]


def _find_sources(nodes: Sequence[ast.Node]) -> dict[ast.Symbol, set[ast.Symbol]]:
    """Return, for each variable that receives a value, the variables that the value reads."""
    sources: dict[ast.Symbol, set[ast.Symbol]] = defaultdict(set)
    for node in nodes:
        match node:
            case ast.Declare(value=ast.Expr() as value) | ast.Assign(value=value):
                for symbol in find_defined_symbols(node):
                    sources[symbol] |= _find_value_symbols(value)
            case ast.ForEach():
                sources[node.symbol] |= node.container.symbols
            case ast.Call() if node.definition:
                for formal, actual in zip(node.definition.arguments, node.bound_arguments, strict=True):
                    sources[formal.symbol] |= actual.symbols if actual else set()
    return sources


def _find_constant_symbols(
    program: Program, nodes: Sequence[ast.Node], sources: Mapping[ast.Symbol, Set[ast.Symbol]]
) -> set[ast.Symbol]:
    """Return the data, the loop counters, and the variables that only ever receive those or sizes."""
    constants = {declaration.symbol for declaration in program.get_declarations("data", "transformed data")}
    for node in nodes:
        match node:
            case ast.For() | ast.Argument(is_data=True):
                constants.add(node.symbol)
    while new := {symbol for symbol in sources.keys() - constants if sources[symbol] <= constants}:
        constants |= new
    return constants


def _find_value_symbols(node: ast.Node) -> set[ast.Symbol]:
    """Return the variables whose values an expression reads, except in a subscript or a size function."""
    symbols, stack = set(), [node]
    while stack:
        match stack.pop():
            case ast.Name(symbol=ast.Symbol() as symbol):
                symbols.add(symbol)
            case ast.Call(function) if function in SIZE_FUNCTIONS:
                pass
            case ast.Index(base):
                stack.append(base)
            case other:
                stack += other.children
    return symbols


def _is_many_to_one(node: ast.Node, constants: Set[ast.Symbol]) -> bool:
    """Return True for a branch, a periodic function or a polynomial, which can map distant parameters to one value."""

    def is_varying_sum(operand: ast.Expr) -> bool:
        is_sum = isinstance(operand, ast.Binary) and operand.operator in ("+", "-")
        return is_sum and not operand.symbols <= constants

    match node:
        case ast.If(condition) | ast.Conditional(condition):
            return not _find_value_symbols(condition) <= constants
        case ast.Call("square" | "pow", (base, *_)) | ast.Binary("^" | ".^", base):
            # The square of a lone parameter is usually a variance, and every search tries changes of sign.
            return is_varying_sum(base)
        case ast.Binary("*" | ".*", left, right):
            return is_varying_sum(left) and is_varying_sum(right)
        case ast.Call(function):
            return function in _MANY_TO_ONE_FUNCTIONS and not node.symbols <= constants
    return False


def _is_likelihood(node: ast.Node, families: tuple[str, ...], constants: Set[ast.Symbol]) -> bool:
    """Return True for a density of data in one of `families`."""
    match node:
        case ast.Call(function, (variate, *_)) if function.startswith(families):
            return bool(variate.symbols) and variate.symbols <= constants
    return False


def list_mixture_terms(node: ast.Node) -> Sequence[ast.Expr]:
    """Return the log densities that `node` mixes, or a single container of them. Empty if it is not a mixture."""
    match node:
        case ast.Call("log_mix", (_, *terms)) | ast.Call("log_sum_exp", (*terms,)):
            return terms
        case ast.Call("log", (argument,)):
            # Use the exponent, since the exponential of a narrow term underflows almost everywhere.
            exponents = [
                exponent for summand in _list_summands(argument) if (exponent := _find_exponent(summand))
            ]
            return exponents if len(exponents) > 1 else []
    return []


def _list_summands(expression: ast.Expr) -> list[ast.Expr]:
    summands, stack = [], [expression]
    while stack:
        match stack.pop():
            case ast.Binary("+", left, right):
                stack += [right, left]
            case summand:
                summands.append(summand)
    return summands


def _find_exponent(expression: ast.Expr) -> ast.Expr | None:
    """Return the argument of the first call of `exp`, if there is one."""
    calls = (node for node in expression.walk() if isinstance(node, ast.Call) and node.function == "exp")
    return next((call.arguments[0] for call in calls), None)
