"""The compact differential sweep. benchmarks/differential.py runs the wide one."""

import pytest
from engines.sweep.compare import AGREES, DISAGREES, compare_cases, read_cases
from engines.sweep.generators import compare_generators

pytestmark = pytest.mark.cmdstan
FAMILIES = ("densities", "tails", "multivariate", "containers", "statements")


def require_agreement(comparisons):
    assert [(item.case, item.form, item.detail) for item in comparisons if item.outcome == DISAGREES] == []
    # Falling back is safe, but these cases are common enough that each must run embedded as it is first written.
    first_forms = {item.case: item.outcome for item in reversed(comparisons)}
    assert set(first_forms.values()) == {AGREES}


def test_densities_and_gradients_agree_with_cmdstan():
    cases = [case for family in FAMILIES for case in read_cases(family, compact=True)]
    require_agreement(list(compare_cases(cases)))


def test_generators_agree_with_cmdstan():
    require_agreement(list(compare_generators(read_cases("generators", compact=True))))
