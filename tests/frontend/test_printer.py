"""The printer: expected text, and the round trip through the parser."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bbstan.frontend import Source, ast, parse, read_source
from bbstan.frontend.builder import ProgramBuilder
from bbstan.frontend.printer import format_expression, format_statements
from bbstan.frontend.rewriting import build_statements

CASES = Path(__file__).parents[1] / "cases"


def parse_expression(text):
    return parse(Source.from_text(f"model {{ target += {text}; }}")).get_statements("model")[0].value


def describe_structure(root):
    """Return the nodes in preorder, without the braces that the printer may add."""
    return [
        (type(node), *(value for _, value in node.syntax_fields if isinstance(value, str | int)))
        for node in root.walk()
        if not isinstance(node, ast.Block)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("((a))+(b*c)", "a + b * c"),
        ("a-(b-c)", "a - (b - c)"),
        ("(-a)^2 + -a^2", "(-a) ^ 2 + -a ^ 2"),
        ("(a^b)^c", "(a ^ b) ^ c"),
        ("(a+b)'[1:, ,(c?1:2):3]", "((a + b)')[1:, :, (c ? 1 : 2):3]"),
        ("normal_lpdf(y|0,1_000)", "normal_lpdf(y | 0, 1000)"),
    ],
)
def test_expressions_have_only_the_parentheses_that_they_need(text, expected):
    assert format_expression(parse_expression(text)) == expected


def extend_expressions(operands):
    operators = st.sampled_from(
        ["+", "-", "*", "/", "%", ".*", "\\", "%/%", "^", ".^", "<", "==", "&&", "||"]
    )
    return st.one_of(
        st.builds(ast.Binary, operators, operands, operands),
        st.builds(ast.Unary, st.sampled_from("+-!"), operands),
        st.builds(ast.Transpose, operands),
        st.builds(ast.Conditional, operands, operands, operands),
        st.builds(ast.Index, operands, st.tuples(operands | st.builds(ast.Slice, operands, operands))),
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.recursive(st.builds(ast.Name, st.sampled_from("abc")), extend_expressions, max_leaves=8))
def test_a_printed_expression_parses_to_the_same_tree(expression):
    assert describe_structure(parse_expression(format_expression(expression))) == describe_structure(
        expression
    )


def test_a_printed_program_parses_to_the_same_tree():
    for path in sorted(CASES.glob("[bmo]*/*/model.stan")):
        original = parse(read_source(path))
        reparsed = parse(ProgramBuilder(original).to_source(keep_comments=True))
        for name, statements in original.block_bodies.items():
            assert describe_structure(ast.Block(reparsed.block_bodies[name])) == describe_structure(
                ast.Block(statements)
            )


def test_an_else_stays_with_its_own_if():
    (inner,) = build_statements("if (b) x = 1;")
    (other,) = build_statements("x = 2;")
    assert (
        format_statements([ast.If(ast.Name("a"), inner, other)])
        == "if (a) {\n  if (b)\n    x = 1;\n} else {\n  x = 2;\n}"
    )


def test_each_printed_line_names_the_line_that_it_came_from():
    builder = ProgramBuilder(
        parse(Source.from_text("parameters { real a, b; }\n\n\nmodel { a ~ normal(0, 1); }", "m.stan"))
    )
    builder.prepend_statements("data", build_statements("int N;"))
    source = builder.to_source()
    assert source.locate_offset(source.text.index("real b")) == "m.stan, line 1"
    assert source.locate_offset(source.text.index("a ~")) == "m.stan, line 4"


def test_a_long_sum_does_not_exhaust_the_stack():
    text = " + ".join(["a"] * 3000)
    assert format_expression(parse_expression(text)) == text
