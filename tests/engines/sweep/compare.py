"""Running cases on both engines."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from engines.sweep.forms import (
    DIRECTORY,
    MATRICES,
    REALS,
    SCALARS,
    SIZES,
    Form,
    build_reference_program,
    find_variables,
    generate_forms,
    to_statements,
)

from bbstan.engines import get_engine
from bbstan.engines.cmdstan.workspace import CrashError
from bbstan.engines.protocol import InvalidProgramError, SizeMismatchError, UnsupportedProgramError
from bbstan.errors import BBStanError
from bbstan.frontend import Source, parse
from bbstan.runtime.console import suppress_messages

AGREES, FALLS_BACK, DISAGREES = "agrees", "falls back", "disagrees"
_Z = -0.5
"""Only the first iteration of a "loop in a branch" runs."""


@dataclass(frozen=True)
class Comparison:
    case: str
    form: str
    program: str
    outcome: str
    detail: str = ""


def read_cases(family: str, compact: bool = False) -> list[str]:
    lines = (DIRECTORY / "cases" / f"{family}.txt").read_text().splitlines()
    case_lines = [line for line in lines if line and not line.startswith("#")]
    return [line.lstrip("* ") for line in case_lines if line.startswith("*") or not compact]


def _generate_inputs(case: str, length: int, wrong_sizes: tuple, scalars: str) -> dict:
    """Sizes and values for every variable. Those that the case does not use are empty."""
    rng, used = np.random.default_rng(1), find_variables(case) + "km"
    inputs = {size: length if size[1] in used else 0 for size in SIZES} | dict(wrong_sizes)
    for name in REALS:
        if name in MATRICES:
            shape = (inputs[f"R{name}"], inputs[f"C{name}"])
        else:
            shape = () if name in SCALARS else (inputs[f"N{name}"],)
        inputs[name] = (
            np.full(shape, rng.uniform(0.2, 0.8)) if name in scalars else rng.uniform(0.2, 0.8, shape)
        )
    integers = {"k": np.arange(inputs["Nk"]) % 2, "m": 1 + (np.arange(inputs["Nm"]) + 1) % 3}
    return inputs | integers | {"N": length, "padding": rng.random(200)}


def _flatten_values(values: dict, names: str) -> np.ndarray:
    return np.concatenate([[], *(np.ravel(values[name], order="F") for name in names)])


def compare_cases(cases: list[str], only: str | None = None) -> Iterator[Comparison]:
    """One compile serves all of these cases, even if `only` one is run."""
    program = parse(Source.from_text(build_reference_program(cases)))

    @cache
    def compute_reference(
        which: int, length: int, wrong_sizes: tuple, scalars: str
    ) -> tuple[dict, float, dict]:
        inputs = _generate_inputs(cases[which], length, wrong_sizes, scalars)
        loaded = get_engine("cmdstan").load_program(program, inputs | {"which": which}, None, None)
        point = np.r_[_Z, _flatten_values(inputs, REALS)][None]
        try:
            value, gradient = loaded.log_density(point, True)
        except (CrashError, SizeMismatchError):  # the embedded engine must then refuse the sizes too
            value, gradient = [-np.inf], np.zeros_like(point)
        parts = np.split(gradient[0, 1:], np.cumsum([np.size(inputs[name]) for name in REALS]))
        return inputs, value[0], dict(zip(REALS, parts, strict=False))

    for which, case in enumerate(cases):
        if only not in (None, case):
            continue
        assert np.isfinite(compute_reference(which, 3, (), "")[1]), f"CmdStan rejects the case {case}"
        for form in generate_forms(case):
            outcome = _compare_form(
                form, *compute_reference(which, form.length, form.wrong_sizes, form.scalars)
            )
            yield Comparison(
                case, repr(form).replace(repr(to_statements(case)), "..."), form.build_program(), *outcome
            )


def _compare_form(form: Form, inputs: dict, value: float, gradients: dict) -> tuple[str, str]:
    inputs = inputs | {name: inputs[name][0] for name in form.scalars}
    gradient = _flatten_values(
        gradients | {name: gradients[name].sum() for name in form.scalars}, form.parameters
    )
    point = np.r_[_Z, _flatten_values(inputs, form.parameters)][None]
    try:
        with suppress_messages():
            loaded = get_engine("embedded").load_program(
                parse(Source.from_text(form.build_program())), inputs, None, None, fast=True
            )
    except (
        UnsupportedProgramError,
        InvalidProgramError,
    ) as reason:  # some functions take only data in some arguments
        return FALLS_BACK, str(reason)
    except BBStanError as error:
        return (DISAGREES, f"raised {error}") if np.isfinite(value) else (AGREES, "")
    if form.context == "generated quantities":
        actual, actual_gradient = loaded.compute_outputs(point, 1).values[0, -1], gradient
    else:
        (actual,), actual_gradients = loaded.log_density(point, True)
        actual_gradient = actual_gradients[0, 1:]
        if not np.isclose(actual, value_only := loaded.log_density(point, True, keep=0)[0][0], rtol=1e-10):
            return DISAGREES, f"{actual} with the gradient and {value_only} without"
    if not np.isfinite(value) or not np.isfinite(actual):
        return (
            (AGREES, "")
            if np.isfinite(value) == np.isfinite(actual)
            else (DISAGREES, f"{actual}, not {value}")
        )
    # An ODE solver chooses its steps by the sensitivities too, so data in place of a parameter move its answer.
    tolerance = 1e-5 if "ode_" in form.statements else 1e-7
    if not form.drops_constants and not np.isclose(actual, value, rtol=tolerance, atol=1e-9):
        return DISAGREES, f"{actual}, not {value}"
    # The engines' releases of Stan differ by about 1e-6 in the gradient of a normal tail probability.
    if not np.allclose(actual_gradient, gradient, rtol=2e-5, atol=2e-5, equal_nan=True):
        return DISAGREES, f"gradient {actual_gradient[:6]}, not {gradient[:6]}"
    return AGREES, ""
