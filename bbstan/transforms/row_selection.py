"""The program on a subset of its rows, with transformed data still computed from all of them."""

from bbstan.frontend import Program, Source, ast
from bbstan.frontend.ast import Node, Symbol
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.naming import choose_prefix
from bbstan.frontend.rewriting import build_statements, create_type_spec, create_variable, refer_to_symbol
from bbstan.frontend.types import INT, INT_ARRAY
from bbstan.transforms.slicing import remove_dead_statements


def build_selected_rows_program(program: Program, size_name: str) -> tuple[Source, str, str]:
    """Return a program whose density reads only selected rows of each variable that has an axis of size `size_name`.

    It also returns the names of two more data variables: the number of selected rows, and their indices from 1. The
    result is not the likelihood of those rows if the program relates rows to each other, so the caller must check it.
    """
    prefix, builder = choose_prefix(program), ProgramBuilder(program)
    count, rows = create_variable(f"{prefix}count", INT), create_variable(f"{prefix}rows", INT_ARRAY)
    builder.append_statements("data", build_statements("int $n; array[$n] int $rows;", n=count, rows=rows))
    replacements: dict[Symbol | None, ast.Name] = {}
    for declaration in program.get_declarations("data", "transformed data"):
        symbol, shape = declaration.symbol, declaration.type_spec.shape
        is_row_axis = [isinstance(size, ast.Name) and size.name == size_name for size in shape]
        if declaration.name == size_name:
            replacements[symbol] = count
        elif any(is_row_axis) and declaration.type_spec.element_kind != "tuple":
            replacements[symbol] = create_variable(f"{prefix}selected_{declaration.name}", symbol.type)
            sizes = [count if is_rows else size for size, is_rows in zip(shape, is_row_axis, strict=True)]
            subscripts = tuple(rows if is_rows else ast.Slice(None, None) for is_rows in is_row_axis)
            selection = ast.Declare(
                create_type_spec(symbol.type, sizes),
                replacements[symbol].name,
                ast.Index(refer_to_symbol(symbol), subscripts),
            )
            builder.append_statements("transformed data", [selection])

    def replace_name(_: Node, node: Node) -> Node:
        return replacements.get(node.symbol, node) if isinstance(node, ast.Name) else node

    builder.rewrite_nodes(replace_name, "transformed parameters", "model")
    remove_dead_statements(builder)
    return builder.to_source(), count.name, rows.name
