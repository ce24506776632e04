"""A program under transformation, which is printed once at the end."""

from collections.abc import Iterable, Mapping
from typing import Any

from bbstan.frontend.ast import Stmt
from bbstan.frontend.printer import format_program
from bbstan.frontend.program import BLOCKS, Program
from bbstan.frontend.rewriting import Replacement, Rule, replace_nodes, rewrite_nodes
from bbstan.frontend.source import Source


class ProgramBuilder:
    """A mutable copy of a program's blocks.

    Rewriting gives new identities to the ancestors of what changed. So apply all replacements that are keyed by
    the original nodes in one call.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.blocks: dict[str, tuple[Stmt, ...]] = dict(program.block_bodies)

    def prepend_statements(self, block_name: str, statements: Iterable[Stmt]) -> None:
        """Add statements at the start of a block, which is created if they need it."""
        if statements := tuple(statements):
            self.blocks[block_name] = statements + self.blocks.get(block_name, ())

    def append_statements(self, block_name: str, statements: Iterable[Stmt]) -> None:
        if statements := tuple(statements):
            self.blocks[block_name] = self.blocks.get(block_name, ()) + statements

    def remove_block(self, block_name: str) -> None:
        self.blocks.pop(block_name, None)

    def rewrite_nodes(self, rule: Rule, *block_names: str) -> None:
        """Apply `rule` to every node of these blocks, or of all blocks if none is named."""
        for name in self.blocks.keys() & (block_names or BLOCKS):
            self.blocks[name] = rewrite_nodes(self.blocks[name], rule)

    def replace_nodes(self, replacements: Mapping[Any, Replacement]) -> None:
        self.blocks = {name: replace_nodes(body, replacements) for name, body in self.blocks.items()}

    def to_source(self, keep_comments: bool = False) -> Source:
        """Print the program. Its `origins` give the user's line for each statement."""
        blocks = {name: self.blocks[name] for name in BLOCKS if name in self.blocks}
        return format_program(blocks, self.program.source, keep_comments)
