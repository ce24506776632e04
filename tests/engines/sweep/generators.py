"""Random number generators, which must agree in distribution, and in transformed data draw for draw."""

import re
from collections.abc import Iterator

import numpy as np
from engines.sweep.compare import AGREES, DISAGREES, FALLS_BACK, Comparison
from scipy.stats import ks_2samp

from bbstan import Model
from bbstan.engines.embedded.passes.substitutes import has_substitute
from bbstan.runtime.console import suppress_messages

_DRAWS = 4000
_NOT_PLAIN = re.compile(r";|own|_rng\(\w+_rng")
_FALSE_ALARM_RATE = 1e-5
_DATA = {"u": [0.3, 0.75, 0.5], "v": [0.6, 0.25, 0.4], "S": [[2, 0.9, 0.3], [0.9, 1, -0.2], [0.3, -0.2, 1.5]]}
_FUNCTIONS = """
    real own_sum(real x) { real s = 0; for (n in 1:3) s += x; return s; }
    real own_rng(real mu) { real y = normal_rng(mu, 1); while (y < 0) y = normal_rng(mu, 1); return y; }
    real own_noise_rng() { return std_normal_rng(); }"""
_CONTEXTS = {
    "plain": "{draw}",
    "branch": "if (z > -9) {draw}",
    "rejection loop": "{{ real s = -1; while (s < 0) {{ {draw} s = std_normal_rng(); }} }}",
}


def _build_draw(case: str, index: int) -> str:
    """A case is an expression, after any statements that it needs."""
    *statements, result = case.split(";")
    return f"{{ {''.join(f'{item};' for item in statements)} t[{index}] = {result}; }}"


def _build_program(cases: list[str], context: str, in_data: list[str]) -> str:
    drawn = " ".join(
        _CONTEXTS[context].format(draw=_build_draw(case, i)) for i, case in enumerate(cases, start=1)
    )
    return f"""functions {{ {_FUNCTIONS} }} data {{ vector[3] u; vector[3] v; matrix[3, 3] S; }}
        transformed data {{ real a = 0.4; vector[{1 + len(in_data)}] fixed = [{", ".join(["0", *in_data])}]'; }}
        parameters {{ real z; }}
        generated quantities {{ vector[{len(cases)}] t; {drawn} vector[{1 + len(in_data)}] seen = fixed; }}"""


def compare_generators(cases: list[str]) -> Iterator[Comparison]:
    # Neither statements, the user's functions nor one draw inside another stay embedded in transformed data.
    native = [
        case
        for case in cases
        if not any(map(has_substitute, re.findall(r"\w+", case))) and not _NOT_PLAIN.search(case)
    ]
    points = np.zeros((_DRAWS, 1))
    expected = (
        Model(_build_program(cases, "plain", native), _DATA, "cmdstan", seed=5)
        .compute_outputs(points, 1)
        .values
    )

    def compare_program(case: str, form: str, text: str, agrees) -> Comparison:
        with suppress_messages():
            model = Model(text, _DATA, seed=5)
        if not model.capabilities.in_process:
            return Comparison(case, form, text, FALLS_BACK)
        return Comparison(
            case, form, text, AGREES if agrees(model.compute_outputs(points, 2).values) else DISAGREES
        )

    for column, case in enumerate(cases, start=1):

        def has_same_distribution(values: np.ndarray, column: int = column) -> bool:
            return ks_2samp(values[:, 1], expected[:, column], method="asymp").pvalue > _FALSE_ALARM_RATE

        for context in _CONTEXTS:
            yield compare_program(case, context, _build_program([case], context, []), has_same_distribution)

    def has_same_draws(values: np.ndarray) -> bool:
        return np.allclose(values[0, -len(native) :], expected[0, -len(native) :])

    yield compare_program(
        "every native generator", "transformed data", _build_program(["0"], "plain", native), has_same_draws
    )
