"""A parsed Stan program: its blocks and their declarations."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bbstan.errors import ProgramError
from bbstan.frontend import ast
from bbstan.frontend.parser import create_syntax_error, parse_blocks
from bbstan.frontend.printer import format_expression, format_statements
from bbstan.frontend.resolution import resolve_names
from bbstan.frontend.signatures import normalize_density_name
from bbstan.frontend.source import Source

BLOCKS = (
    "functions",
    "data",
    "transformed data",
    "parameters",
    "transformed parameters",
    "model",
    "generated quantities",
)
OUTPUT_BLOCKS = ("parameters", "transformed parameters", "generated quantities")
DENSITY_BLOCKS = ("functions", "transformed parameters", "model")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


@dataclass(frozen=True)
class Program:
    """A program that parses, with its names resolved. Only Stan checks its types and scopes."""

    source: Source
    block_bodies: Mapping[str, tuple[ast.Stmt, ...]] = field(repr=False, compare=False)
    """The statements of each block that the program has, in Stan's order."""

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (self.source,)

    @property
    def text(self) -> str:
        return self.source.text

    @property
    def has_derived_outputs(self) -> bool:
        """True if it has a block of transformed parameters or of generated quantities."""
        return self.has_block("transformed parameters") or self.has_block("generated quantities")

    def has_block(self, block_name: str) -> bool:
        return block_name in self.block_bodies

    def get_statements(self, block_name: str) -> tuple[ast.Stmt, ...]:
        """Return a block's top-level statements, or none if the block is absent."""
        return self.block_bodies.get(block_name, ())

    def get_declarations(self, *block_names: str) -> list[ast.Declare]:
        """Return the top-level declarations of these blocks, in order."""
        statements = (statement for name in block_names for statement in self.get_statements(name))
        return [statement for statement in statements if isinstance(statement, ast.Declare)]

    @property
    def functions(self) -> list[ast.FunctionDefinition]:
        return [node for node in self.get_statements("functions") if isinstance(node, ast.FunctionDefinition)]

    def iter_nodes(self, *block_names: str) -> Iterator[ast.Node]:
        """Iterate over every node of these blocks, or of all blocks if none is named."""
        for name in block_names or self.block_bodies:
            for statement in self.get_statements(name):
                yield from statement.walk()

    def find_identifiers(self, *block_names: str) -> frozenset[str]:
        """Return the variables and functions that these blocks refer to. `f_lupdf` is given as `f_lpdf`."""
        return frozenset(
            normalize_density_name(node.name if isinstance(node, ast.Name) else node.function)
            for node in self.iter_nodes(*block_names)
            if isinstance(node, ast.Name | ast.Call)
        )

    def locate_node(self, node: ast.Node) -> str:
        """Return a location for a message, such as `model.stan, line 3`."""
        span = next((descendant.span for descendant in node.walk() if descendant.span), None)
        return self.source.locate_offset(span.start) if span else self.source.name

    def quote_node(self, node: ast.Node) -> str:
        """Return a node as the user wrote it, on one line and without comments. For messages only."""
        if node.span:
            text = _COMMENT.sub(" ", self.text[node.span.start : node.span.end])
        else:
            text = format_statements([node]) if isinstance(node, ast.Stmt) else format_expression(node)
        return " ".join(text.split())


def parse(source: Source) -> Program:
    """Parse a program and resolve its names, or raise a `ProgramError` that quotes the line at fault."""
    bodies: dict[str, tuple[ast.Stmt, ...]] = {}
    for name, statements, span in parse_blocks(source):
        if name not in BLOCKS or any(BLOCKS.index(earlier) >= BLOCKS.index(name) for earlier in bodies):
            raise ProgramError(
                f"{source.locate_offset(span.start)}: a block named `{name[:40]}` is not allowed here.\n"
                f"    {source.quote_line(span.start)}\n"
                f"Stan's blocks come at most once each, in this order: {', '.join(BLOCKS)}."
            )
        for statement in statements:
            if not _is_allowed_in_block(statement, name):
                offset = (statement.span or span).start
                raise create_syntax_error(source, offset, f"this is not allowed in the {name} block.")
        bodies[name] = statements
    resolve_names(bodies)
    return Program(source, bodies)


def _is_allowed_in_block(statement: ast.Stmt, block_name: str) -> bool:
    if block_name not in ("data", "parameters"):
        return isinstance(statement, ast.FunctionDefinition) == (block_name == "functions")
    if isinstance(statement, ast.Declare):
        return len(statement.type_spec.array_sizes) == statement.type_spec.array_rank
    return isinstance(statement, ast.Skip)
