"""The manual's examples print what it shows, its reference is complete, and links to its pages resolve."""

import inspect
import re

import pytest
import typer.main
from doc_examples import PAGES, ROOT, find_examples, is_same_output, run_examples

import bbstan
from bbstan import cli, errors
from bbstan.report.figures import render_plot

RESULT_TYPES = {"Comparison", "Draws", "InfluentialObservations", "ModelComparison", "PriorSensitivity"}
PUBLIC_CALLS = sorted(set(bbstan.__all__) - RESULT_TYPES - {"BBStanError"})
COMMANDS = typer.main.get_command(cli.app).commands


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_sections(page):
    """Return the text under each heading, keyed by the anchor that GitHub gives the heading."""
    _, *parts = re.split(r"^#+ (.*)\n", page.read_text(encoding="utf-8"), flags=re.M)
    anchors = (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


def format_call(name, function):
    """Return the signature of `function` without annotations, as the reference writes it."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}".replace("'", '"')


def is_valid_link(directory, link):
    path, _, anchor = link.partition("#")
    target = directory / path
    return target.exists() and (not anchor or anchor in read_sections(target))


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning")
@pytest.mark.parametrize("page", list(filter(find_examples, PAGES)), ids=get_page_id)
def test_examples_run_and_print_stored_output(page, tmp_path):
    for example, output, plot in run_examples(page, tmp_path):
        if example["output"] is not None and not is_same_output(example["output"], output):
            assert output == example["output"], f"Run `python tests/doc_examples.py {get_page_id(page)}`."
        if example["figure"]:
            assert render_plot(plot).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("stored", "actual", "expected"),
    [
        ("b  0.485  1.2e-05", "b 0.4851 1.3e-05", True),
        ("nuts good 0.00 0.11", "nuts good 0.00 9.50", True),
        ("nuts good 0.00 0.11", "nuts good 0.05 0.11", False),
        ("b 0.485", "b 0.495", False),
        ("b 0.485", "b -0.485", False),
        ("b 0.485", "b 0.485 1", False),
        ("row 138", "row 139", False),
        ("adequate 1.2", "overconfident 1.2", False),
    ],
)
def test_output_comparison_ignores_only_rounding_and_elapsed_time(stored, actual, expected):
    assert is_same_output(stored, actual) == expected


@pytest.mark.parametrize("name", PUBLIC_CALLS)
def test_reference_gives_signature_and_describes_each_argument(name):
    sections = read_sections(ROOT / "docs/reference/api.md")
    section, function = sections[name.lower()], getattr(bbstan, name)
    assert format_call(name, function) in " ".join(section.split())
    descriptions = section + sections["common-arguments"] + sections["observation-options"]
    assert [key for key in inspect.signature(function).parameters if f"`{key}`" not in descriptions] == []


@pytest.mark.parametrize("type_name", sorted(RESULT_TYPES))
def test_reference_gives_signature_of_each_documented_method(type_name):
    text = (ROOT / "docs/reference/results.md").read_text(encoding="utf-8")
    calls = [
        format_call(name, method)
        for name, method in inspect.getmembers(getattr(bbstan, type_name), inspect.isfunction)
        if not name.startswith("_") and re.search(r"(Parameters|Examples)\n", method.__doc__ or "")
    ]
    assert [name for name in [type_name, *calls] if f"`{name}`" not in text] == []


def test_reference_names_each_error_type():
    section = read_sections(ROOT / "docs/reference/api.md")["errors"]
    assert [
        name for name, _ in inspect.getmembers(errors, inspect.isclass) if f"`{name}`" not in section
    ] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_reference_names_each_command_option(name):
    sections = read_sections(ROOT / "docs/reference/commands.md")
    if name in sections:
        text = sections[name]
    else:
        [row] = re.findall(rf"^\| `{name}` \|.*", "".join(sections.values()), re.M)
        text = row + sections["shared-options"]
    options = {
        option for parameter in COMMANDS[name].params for option in parameter.opts + parameter.secondary_opts
    }
    assert {option for option in options if option.startswith("--")} <= set(re.findall(r"--[\w-]+", text))


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.md")], ids=get_page_id
)
def test_relative_links_and_anchors_resolve(page):
    links = re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text(encoding="utf-8"))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not is_valid_link(page.parent, link)] == []


def test_pages_named_in_source_and_notebooks_exist():
    sources = [*ROOT.glob("bbstan/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.ipynb")]
    pattern = re.compile(r"docs/[\w/-]+\.md(?:#[\w-]+)?")
    links = {link for source in sources for link in pattern.findall(source.read_text(encoding="utf-8"))}
    assert links and [link for link in links if not is_valid_link(ROOT, link)] == []
