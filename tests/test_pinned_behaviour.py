"""The programs in tests/cases are classified and weighted as recorded.

After an intended change, update the record:

    python benchmarks/pin_behaviour.py record tests/cases tests/cases/pinned_behaviour.json --match CASE
"""

import json
import runpy
from pathlib import Path

import pytest
from known_cases import CASES

PINNING = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "pin_behaviour.py"))
RECORDS = json.loads((CASES / "pinned_behaviour.json").read_bytes())


@pytest.fixture(scope="module")
def corpus():
    return {entry["name"]: entry for entry in PINNING["read_corpus"](CASES)}


@pytest.mark.parametrize("name", RECORDS)
def test_case_matches_record(corpus, name):
    actual = PINNING["record_entry"](corpus[name])
    assert list(PINNING["find_differences"](RECORDS[name], actual)) == []


def test_changed_record_is_detected(corpus):
    name = "bootstrap/censored"
    changed = corpus[name] | {"text": corpus[name]["text"].replace("_lccdf", "_lcdf")}
    differences = list(PINNING["find_differences"](RECORDS[name], PINNING["record_entry"](changed)))
    assert [difference.partition(":")[0] for difference in differences] == ["gradient.gradient"]
