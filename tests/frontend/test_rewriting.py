"""Templates and tree-to-tree rewriting."""

from bbstan.frontend import Source, ast, parse
from bbstan.frontend.printer import format_expression, format_statements
from bbstan.frontend.rewriting import Rewrites, build_expression, build_statements, rewrite_nodes


def test_a_bound_operand_keeps_its_grouping():
    total = build_expression("a + b")
    assert (
        format_expression(build_expression("$x * $f($arguments)", x=total, f="g", arguments=[-1, 0.5]))
        == "(a + b) * g(-1, 0.5)"
    )


def test_statements_bound_as_a_loop_body_get_braces():
    statements = build_statements("for ($i in 1:3) $body;", i="k", body=build_statements("a = 1; b = 2;"))
    assert format_statements(statements) == "for (k in 1:3) {\n  a = 1;\n  b = 2;\n}"


def test_rewrites_compose_and_leave_other_nodes_as_they_are():
    text = "model { real a = 1; if (a) target += a; print(a); }"
    declaration, branch, message = statements = parse(Source.from_text(text)).get_statements("model")
    rewrites = Rewrites()
    rewrites.insert_before(declaration, build_statements("int n = 0;"))
    rewrites.insert_before(branch.then_branch, build_statements("n += 1;"))
    rewrites.update_node(branch.then_branch.value, lambda value: ast.Unary("-", value))
    result = rewrite_nodes(statements, rewrites)
    assert format_statements(result[:3]) == "int n = 0;\nreal a = 1;\nif (a) {\n  n += 1;\n  target += -a;\n}"
    assert result[1] is declaration and result[3] is message
