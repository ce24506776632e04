"""Run the manual's examples. `python tests/doc_examples.py [PAGE ...]` rewrites their stored output and figures.

Python blocks run in order, in one namespace for each page, and so do the `bbstan` lines of shell blocks. A `text` block
directly after an example stores its standard output. An image directly after it stores the plot that its last
expression returns. An HTML comment directly before an example gives the reason to skip it.
"""

import ast
import contextlib
import io
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

from bbstan.report.figures import render_plot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(
    r"(?<!-->\n)^```(?P<language>python|sh)\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<output>.*?)^```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<figure>figures/[^)]+)\))?",
    re.S | re.M,
)
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")
ELAPSED_SECONDS = re.compile(r"^(\w+ +(?:good|rough|bad|robust|none)\b.*?) +[\d.]+$", re.M)
RELATIVE_TOLERANCE = Decimal("0.002")


def find_examples(page):
    return list(EXAMPLE.finditer(page.read_text(encoding="utf-8")))


def run_examples(page, directory):
    """Run the page's examples in `directory`, and return (match, standard output, last value) for each."""
    for name in ("examples", "stan"):
        shutil.copytree(ROOT / name, directory / name)
    namespace = {"__name__": "__main__"}
    results = []
    with contextlib.chdir(directory):
        for example in find_examples(page):
            if example["language"] == "sh":
                results.append((example, run_commands(example["code"]), None))
                continue
            with contextlib.redirect_stdout(io.StringIO()) as output:
                value = run_python(example["code"], namespace, page.name)
            results.append((example, output.getvalue(), value))
    return results


def run_python(code, namespace, filename):
    """Execute `code`, and return the value of its last statement if that is an expression."""
    module = ast.parse(code)
    expression = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else None
    exec(compile(module, filename, "exec"), namespace)
    return expression and eval(compile(ast.Expression(expression), filename, "eval"), namespace)


def run_commands(code):
    output = ""
    for line in re.findall(r"^bbstan .*", code, re.M):
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        process = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
        output += process.stdout
    return output


def is_same_output(stored, actual):
    """Return whether two outputs agree, apart from white space, elapsed times and rounding.

    Numbers may differ by one unit in the last printed digit, or by `RELATIVE_TOLERANCE`.
    """
    stored_parts, actual_parts = (NUMBER.split(ELAPSED_SECONDS.sub(r"\1", text)) for text in (stored, actual))
    if [part.split() for part in stored_parts[::2]] != [part.split() for part in actual_parts[::2]]:
        return False
    for first, second in zip(map(Decimal, stored_parts[1::2]), map(Decimal, actual_parts[1::2]), strict=True):
        exponent = min(first.as_tuple().exponent, second.as_tuple().exponent)
        last_digit = Decimal(10) ** exponent if exponent < 0 else 0
        if abs(first - second) > max(last_digit, RELATIVE_TOLERANCE * abs(first)):
            return False
    return True


def update_page(page):
    """Store the current output and figures of the page's examples."""
    text = page.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as directory:
        results = run_examples(page, Path(directory))
    for example, output, plot in reversed(results):
        if example["figure"]:
            (page.parent / example["figure"]).write_bytes(render_plot(plot))
        if example["output"] is not None:
            text = text[: example.start("output")] + output + text[example.end("output") :]
    page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    for page in [Path(argument).resolve() for argument in sys.argv[1:]] or PAGES:
        if any(example["output"] is not None or example["figure"] for example in find_examples(page)):
            update_page(page)
