"""A program whose generated quantities are the arguments of another program's densities.

The transformed parameters and the model block run as generated quantities. Each time that a site runs, it appends
its operands to one flat vector, and their lengths to a layout. Whatever the sites do not depend on is removed, and
so is every constraint, so that any values can be substituted for the data and the parameters.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bbstan.analysis.density_sites import DensitySite, RowLoop, SimulationError
from bbstan.analysis.use_def import find_defined_symbols
from bbstan.frontend import Program, Source, ast
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import choose_prefix
from bbstan.frontend.rewriting import (
    Rewrites,
    build_expression,
    build_statement,
    build_statements,
    create_type_spec,
    create_variable,
    replace_nodes,
    rewrite_nodes,
)
from bbstan.frontend.signatures import normalize_density_name
from bbstan.frontend.types import INT, MATRIX, REAL
from bbstan.transforms.prediction.summaries import SummaryRestriction

LAYOUT_WIDTH = 10
"""A layout row has the site's index, its number of events, and the lengths of up to eight operands."""
ROW_TOTAL = "row total"
"""The family of the record that ends each iteration of a `RowLoop`: the element's number and its log density."""

_GLM_FAMILIES = {
    "normal_id_glm": ("normal", "$b + $a * $c", "$d"),
    "bernoulli_logit_glm": ("bernoulli_logit", "$b + $a * $c"),
    "poisson_log_glm": ("poisson_log", "$b + $a * $c"),
    "neg_binomial_2_log_glm": ("neg_binomial_2_log", "$b + $a * $c", "$d"),
    "binomial_logit_glm": ("binomial_logit", "$a", "$c + $b * $d"),
    "ordered_logistic_glm": ("ordered_logistic", "$a * $b", "$c"),
    "categorical_logit_glm": ("categorical_logit_glm", "$a * $c", "$b"),
}
"""A family without the design matrix, and its arguments in terms of the original's arguments a, b, c and d."""
_VARIABLE_NAMES = (
    "capacity",
    "layout_capacity",
    "selection_size",
    "selection",
    "component",
    "numbers",
    "fill",
)
_STATE_NAMES = ("values", "layout", "position", "layout_position", "output", "count", "total", "operand")


@dataclass(frozen=True)
class RecordedSite:
    """What one site appends: its variate, its family's arguments, and then any bounds."""

    family: str
    operands: tuple[ast.Expr, ...]
    statement: ast.Node
    has_lower: bool = False
    has_upper: bool = False

    @staticmethod
    def from_site(site: DensitySite) -> "RecordedSite":
        family, (variate, *arguments) = site.call.family, site.call.arguments
        if family in _GLM_FAMILIES:
            bindings = dict(zip("abcd", arguments, strict=False))
            family, *templates = _GLM_FAMILIES[family]
            arguments = [build_expression(template, **bindings) for template in templates]
        operands = (variate, *arguments, *filter(None, (site.lower, site.upper)))
        return RecordedSite(family, operands, site.statement, bool(site.lower), bool(site.upper))


@dataclass(frozen=True)
class RecordingProgram:
    """Its outputs are the numbers of values and of layout entries, the layout, and then the values.

    It adds data with the `prefix`: `capacity` and `layout_capacity` are the lengths of the two buffers, and 0 only
    counts. A non-empty `selection` lists the values to output. For a `RowLoop`, `numbers` has the outcome's shape
    and identifies its elements. A positive `component` sets that density of each row to 1 and the others to 0.
    It also adds a last parameter, which is output for any value that was not recorded.
    """

    source: Source
    prefix: str
    sites: Sequence[RecordedSite]
    data_names: Sequence[str]
    parameters: Sequence[ast.Declare]
    size_data: Mapping[str, int]
    """Further data that it needs."""


def build_recording_program(
    program: Program,
    sites: Sequence[DensitySite],
    row_loop: RowLoop | None = None,
    sizes: Mapping[str, tuple[int, int]] | None = None,
) -> RecordingProgram:
    """Return the program that records `sites`. `sizes` is the argument of `SummaryRestriction`."""
    writer, builder = _RecordWriter(program), ProgramBuilder(program)
    if row_loop:
        writer.record_row_loop(row_loop, sites)
    else:
        for site in sites:
            writer.rewrites.insert_before(site.statement, writer.record_site(RecordedSite.from_site(site)))  # type: ignore[arg-type]
    builder.rewrite_nodes(writer.rewrites, "transformed parameters", "model")
    body = builder.blocks.get("transformed parameters", ()) + builder.blocks.get("model", ())
    blocks = {name: program.get_statements(name) for name in ("data", "transformed data", "parameters")}
    blocks = _remove_unused_statements(
        {
            name: rewrite_nodes(statements, _relax_node)
            for name, statements in (blocks | {"model": body}).items()
        },
        {writer.names[name] for name in _STATE_NAMES},
    )
    recording_loops = [
        node
        for item in blocks["model"]
        for node in item.walk()
        if writer.names["values"] in node.variable_names
    ]
    builder.blocks = {"functions": program.get_statements("functions"), **blocks}
    # The blocks read the sizes as data, so that one compiled program serves any number of rows. Functions cannot.
    sizes = sizes or {}
    names = {size: (f"{writer.prefix}fitted_{size}", f"{writer.prefix}total_{size}") for size in sizes}
    size_data = {name: value for size in sizes for name, value in zip(names[size], sizes[size], strict=True)}
    builder.rewrite_nodes(SummaryRestriction(names, set(recording_loops)), *blocks)
    builder.rewrite_nodes(SummaryRestriction(sizes), "functions")
    builder.prepend_statements("data", (build_statement("int $name;", name=name) for name in size_data))
    writer.add_buffers(builder, row_loop)
    data, parameters = (
        [item for item in blocks[name] if isinstance(item, ast.Declare)] for name in ("data", "parameters")
    )
    return RecordingProgram(
        builder.to_source(), writer.prefix, writer.sites, [item.name for item in data], parameters, size_data
    )


def _relax_node(_: ast.Node, node: ast.Node) -> ast.Node:
    """Remove a declaration's constraints, and normalise a density, as generated quantities require."""
    if isinstance(node, ast.TypeSpec) and node.element_kind in ("int", "real"):
        return create_type_spec(node.type, node.shape)
    if isinstance(node, ast.Call) and node.suffix in ("lupdf", "lupmf"):
        return replace(node, function=normalize_density_name(node.function))
    return node


def _find_defined_names(statement: ast.Node) -> set[str]:
    names = set()
    for node in statement.walk():
        if isinstance(node, ast.Declare):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            root = ast.get_root_name(node.target)
            names |= {root.name} if root else {symbol.name for symbol in find_defined_symbols(node)}
    return names


def _remove_unused_statements(
    blocks: Mapping[str, Sequence[ast.Stmt]], names: set[str]
) -> dict[str, tuple[Any, ...]]:
    """Return the backward slice of the assignments to `names`. It is flow-insensitive, and goes by name."""

    def select_statement(_: ast.Node, node: ast.Node) -> Any:
        if not isinstance(node, ast.Stmt) or names & _find_defined_names(node):
            return node
        has_jump = any(isinstance(item, ast.Break | ast.Continue) for item in node.walk())
        return node if has_jump and not isinstance(node, ast.Loop) else []

    while True:
        sliced = {name: rewrite_nodes(statements, select_statement) for name, statements in blocks.items()}
        used_names = {
            name for statements in sliced.values() for item in statements for name in item.variable_names
        }
        if used_names <= names:
            return sliced
        names = names | used_names


class _RecordWriter:
    def __init__(self, program: Program) -> None:
        self.program, self.prefix = program, choose_prefix(program)
        self.names = {name: self.prefix + name for name in (*_VARIABLE_NAMES, *_STATE_NAMES)}
        self.rewrites = Rewrites()
        self.sites: list[RecordedSite] = []

    def _build_statements(self, template: str, **bindings: Any) -> tuple[ast.Stmt, ...]:
        return build_statements(template, **self.names, **bindings)

    def record_site(self, site: RecordedSite) -> list[ast.Stmt]:
        """Return the statements that append the site's operands and its layout row."""
        if any(operand.type.base in ("unknown", "tuple") for operand in site.operands):
            raise SimulationError.from_node(
                self.program, site.statement, "has an argument of an unsupported type"
            )
        lengths = [1 if item.type.is_scalar else ast.Call("num_elements", (item,)) for item in site.operands]
        variate = site.operands[0]
        event_count = ast.Call("size", (variate,)) if variate.type.is_nested else 1
        layout_row = [len(self.sites), event_count, *lengths, *[0] * LAYOUT_WIDTH][:LAYOUT_WIDTH]
        self.sites.append(site)
        template = """
            if ($layout_position + $width <= $layout_capacity)
              $layout[($layout_position + 1):($layout_position + $width)] = to_vector({$row});
            $layout_position += $width;"""
        statements = [statement for operand in site.operands for statement in self._append_values(operand)]
        return [*statements, *self._build_statements(template, width=LAYOUT_WIDTH, row=layout_row)]

    def _append_values(self, operand: ast.Expr) -> tuple[ast.Stmt, ...]:
        """Append the elements of `operand` in row-major order."""
        if operand.type.is_scalar:
            return self._build_statements(
                "$position += 1; if ($position <= $capacity) $values[$position] = $x;", x=operand
            )
        if operand.type.is_nested:
            index = create_variable(f"{self.prefix}i{operand.type.array_rank}", INT)
            body = self._append_values(ast.Index(operand, (index,)))
            return self._build_statements("for ($i in 1:size($x)) { $body; }", i=index, x=operand, body=body)
        # stanli miscomputes a branch on the size of an expression of large data, so the size is a variable's.
        template = """{
            vector[num_elements($x)] $operand = to_vector($flat);
            if (rows($operand) > 0 && $position + rows($operand) <= $capacity)
              $values[($position + 1):($position + rows($operand))] = $operand;
            $position += rows($operand);
        }"""
        return self._build_statements(
            template, x=operand, flat=ast.Transpose(operand) if operand.type == MATRIX else operand
        )

    def record_row_loop(self, row_loop: RowLoop, sites: Sequence[DensitySite]) -> None:
        """Record each iteration's total, and its densities if `component` is positive."""
        selectors = self._record_components(sites)
        for term in row_loop.terms:
            value = (
                term.node if term.node.type.is_scalar else build_expression("sum($terms)", terms=term.node)
            )
            for operator in ("*", "/"):
                for scaling in term.get_scalings(operator):
                    value = ast.Binary(operator, value, scaling.node)
            (value,) = replace_nodes([value], selectors)
            increment = ast.Assign(ast.Name(self.names["total"]), "-=" if term.is_subtracted else "+=", value)
            self.rewrites.insert_before(term.site.statement, [increment])  # type: ignore[arg-type]
        for node, selector in selectors.items():
            self.rewrites.replace_node(node, selector)
        outcome = ast.get_root_name(row_loop.element)
        assert outcome
        (number,) = replace_nodes(
            [row_loop.element], {outcome: create_variable(self.names["numbers"], outcome.type)}
        )
        total = create_variable(self.names["total"], REAL)
        epilogue = self.record_site(RecordedSite(ROW_TOTAL, (number, total), row_loop.loop))

        def add_total(loop: ast.For) -> ast.Stmt:
            body = loop.body.statements if isinstance(loop.body, ast.Block) else (loop.body,)
            return replace(
                loop, body=ast.Block((*self._build_statements("$count = 0; $total = 0;"), *body, *epilogue))
            )

        self.rewrites.update_node(row_loop.loop, add_total)

    def _record_components(self, sites: Sequence[DensitySite]) -> dict[ast.Node, ast.Expr]:
        """Record and count each density. Return the expressions that replace them, which `component` selects among."""
        selectors: dict[ast.Node, ast.Expr] = {}
        for index, site in enumerate(sites):
            record = self.record_site(RecordedSite.from_site(site))
            prologue = self._build_statements("$count += 1; if ($component > 0) { $record; }", record=record)
            self.rewrites.insert_before(site.statement, prologue)  # type: ignore[arg-type]
            later_count = sum(other.statement is site.statement for other in sites[index + 1 :])
            template = "$component == 0 ? $call : $count - $later == $component ? 0.0 : negative_infinity()"
            selector = build_expression(template, call=replace(site.call), later=later_count, **self.names)
            if site.lower or site.upper:
                selectors[site.statement.children[0]] = ast.Binary("-", selector, _build_log_mass(site))
            else:
                selectors[site.call] = selector
        return selectors

    def add_buffers(self, builder: ProgramBuilder, row_loop: RowLoop | None) -> None:
        """Declare the added data, and move the model block into generated quantities."""
        declarations = (
            "int $capacity; int $layout_capacity; int $selection_size; array[$selection_size] int $selection;"
        )
        builder.append_statements("data", self._build_statements(declarations))
        # stanli copies a constant buffer at each assignment, so the buffers start from a parameter.
        builder.append_statements("parameters", self._build_statements("real $fill;"))
        outcome = row_loop and ast.get_root_name(row_loop.element)
        if outcome and outcome.symbol:
            numbers = ast.Declare(create_type_spec(outcome.type, outcome.symbol.shape), self.names["numbers"])
            builder.append_statements("data", [build_statement("int $component;", **self.names), numbers])
        template = """
            vector[2 + $layout_capacity + ($selection_size > 0 ? $selection_size : $capacity)] $output;
            {
              vector[$capacity] $values = rep_vector($fill, $capacity);
              vector[$layout_capacity] $layout = rep_vector($fill, $layout_capacity);
              int $position = 0;
              int $layout_position = 0;
              int $count = 0;
              real $total = 0;
              $body;
              $output[1] = $position;
              $output[2] = $layout_position;
              if ($layout_capacity > 0) $output[3:(2 + $layout_capacity)] = $layout;
              if ($selection_size > 0) $output[(3 + $layout_capacity):] = $values[$selection];
              else if ($capacity > 0) $output[(3 + $layout_capacity):] = $values;
            }"""
        builder.append_statements(
            "generated quantities", self._build_statements(template, body=builder.blocks.pop("model"))
        )


def _build_log_mass(site: DensitySite) -> ast.Expr:
    """Return the log probability of a truncated density's interval."""

    def build_cdf(suffix: str, bound: ast.Expr) -> ast.Expr:
        return ast.Call(f"{site.call.family}_{suffix}", (bound, *site.call.arguments[1:]))

    bounds: Iterable[ast.Expr] = filter(None, (site.upper, site.lower))
    cdfs = [build_cdf("lcdf" if site.upper else "lccdf", bound) for bound in bounds]
    return cdfs[0] if len(cdfs) == 1 else ast.Call("log_diff_exp", tuple(cdfs))
