"""The examples in the package's docstrings run, and print what they show."""

import doctest
import importlib
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import bbstan

ROOT = Path(__file__).parents[1]
METHOD_NAMES = ("bagged", "bootstrap", "jackknife", "laplace", "multimodal", "variational")


class ShownOutputChecker(doctest.OutputChecker):
    """Compares output only where the example shows some, so that it need not reproduce a table or a plot."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


def collect_doctests():
    for path in sorted((ROOT / "bbstan").rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            for test in doctest.DocTestFinder().find(importlib.import_module(name)):
                source = "".join(example.source for example in test.examples)
                if source:
                    marks = [pytest.mark.cmdstan] if "cmdstan" in source else []
                    yield pytest.param(test, source, id=test.name, marks=marks)


@cache
def load_regression_model():
    return bbstan.Model(ROOT / "examples/regression.stan", ROOT / "examples/regression.csv")


@cache
def run_method(name):
    if name == "multimodal":
        model = bbstan.Model(ROOT / "stan/narrow_and_wide.stan", {"N": 3, "x": [2.1, 1.4, 2.6]})
    else:
        model = load_regression_model()
    return getattr(bbstan, name)(model, seed=1)


def build_implicit_variables(test_name, source):
    """Return the variables that `source` reads without assigning. `fit` comes from the method being documented."""
    method_name = next((name for name in METHOD_NAMES if name in test_name.split(".")), "sample")
    factories = {
        "model": load_regression_model,
        "fit": lambda: run_method(method_name),
        "robust": lambda: run_method("jackknife"),
        "comparison": lambda: run_method("compare"),
        "arviz": lambda: pytest.importorskip("arviz"),
    }
    return {
        name: factory()
        for name, factory in factories.items()
        if re.search(rf"\b{name}\b", source) and not re.search(rf"^{name} = ", source, re.MULTILINE)
    }


@pytest.mark.parametrize(("test", "source"), list(collect_doctests()))
def test_docstring_example_runs(test, source, tmp_path, monkeypatch):
    for directory in ("examples", "stan"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    test.globs |= {"bbstan": bbstan, "np": np, **build_implicit_variables(test.name, source)}
    report = []
    runner = doctest.DocTestRunner(
        ShownOutputChecker(), verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE
    )
    assert runner.run(test, out=report.append).failed == 0, "".join(report)
