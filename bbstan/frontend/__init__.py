"""The Stan language. Nothing here runs a program.

`source` reads the text, `parser` builds the tree of `ast`, and `resolution` resolves its names. `types` and
`signatures` give each expression its type. `rewriting` and `builder` transform trees, and `printer` writes them.
"""

from bbstan.frontend.data_declarations import evaluate_declared_shape, get_data_variables
from bbstan.frontend.program import Program, parse
from bbstan.frontend.source import Source, read_source
from bbstan.frontend.upgrade import upgrade_source

__all__ = [
    "Program",
    "Source",
    "evaluate_declared_shape",
    "get_data_variables",
    "parse",
    "read_source",
    "upgrade_source",
]
