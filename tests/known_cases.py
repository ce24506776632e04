"""Loaders for the inputs and expected results in tests/cases."""

import json
from pathlib import Path

import bbstan

CASES = Path(__file__).with_name("cases")


def list_case_names(kind):
    return sorted(path.name for path in (CASES / kind).iterdir())


def load_case_model(case, engine="embedded"):
    return bbstan.Model(CASES / case / "model.stan", CASES / case / "data.json", engine)


def read_case_json(case, name="expected"):
    return json.loads((CASES / case / f"{name}.json").read_text())
