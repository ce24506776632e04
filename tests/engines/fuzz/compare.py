"""Comparison of an engine with the oracle on generated programs."""

from contextlib import contextmanager
from enum import Enum
from itertools import count, islice
from unittest.mock import patch

import numpy as np
from engines.fuzz.grammar import generate_program, render_stan
from engines.fuzz.oracle import NoReferenceError, RejectedError, evaluate_program, generate_data

import bbstan
from bbstan.engines import get_engine
from bbstan.engines.embedded.compaction import program as compaction
from bbstan.engines.protocol import UnsupportedProgramError
from bbstan.frontend import Source, parse
from bbstan.runtime.console import suppress_messages

POINT_COUNT = 3
TOLERANCES = {"rtol": 1e-6, "atol": 1e-7}


class Outcome(Enum):
    AGREES = "agrees"
    AGREES_COMPACTED = "agrees in compact form"
    AGREES_IN_OUTPUTS = "agrees with only its outputs in compact form"
    FALLS_BACK = "falls back to CmdStan"
    DISAGREES = "disagrees"
    SKIPPED = "has no reference value"


@contextmanager
def force_compaction():
    """Compact every program that can be traced, whatever its size and gain, without the check at loading."""
    settings = compaction.COMPACTION._replace(
        min_steps=0, max_nanoseconds_per_step=1e6, max_verified_steps=-1
    )
    with patch.multiple(compaction, COMPACTION=settings, estimate_steps=lambda *_: 10_000):
        yield


def evaluate_oracle(program):
    """The data, the points and the oracle's result at each. None if it rejects the data or is ill-conditioned."""
    data = generate_data(program.seed)
    points = np.random.default_rng([program.seed, 1]).uniform(-1.5, 1.5, (POINT_COUNT, 5))
    try:
        return data, points, evaluate_program(program, data, points)
    except (NoReferenceError, RejectedError):
        return None


def describe_difference(loaded, points, evaluations):
    """The first result of `loaded` that differs from the oracle's, or "" if none does."""
    log_densities, gradients = loaded.log_density(points, True)
    results = {
        "log_density": log_densities,
        "log_density without gradient": loaded.log_density(points, True, keep=0)[0],
        "gradient": gradients,
        "outputs": loaded.compute_outputs(points, 1).values[:, 5:],
    }
    for name, rows in results.items():
        for actual, evaluation in zip(rows, evaluations, strict=True):
            expected = getattr(evaluation, name.split()[0])
            if name == "outputs" and evaluation.gradient is None and np.isnan(actual).all():
                continue  # stanli's interpreter gives no outputs at a point that the model block rejects
            if expected is None:
                if name == "outputs" and not np.isnan(actual[-1]):
                    return f"outputs: {actual}, expected a rejection"
            elif np.shape(actual) != np.shape(expected) or not np.allclose(actual, expected, **TOLERANCES):
                return f"{name}: {actual}, expected {expected}"
    return ""


def compare_embedded(seed):
    """Return the `Outcome` of the embedded engine on this seed's program, and its details."""
    program = generate_program(seed)
    if (reference := evaluate_oracle(program)) is None:
        return Outcome.SKIPPED, ""
    data, points, evaluations = reference
    # A `Source` loads as a generated variant does. It runs the same MIR, and skips the slow parse and size checks.
    source = Source.from_text(render_stan(program))
    try:
        with suppress_messages():
            loaded = get_engine("embedded").load_program(
                source if seed % 10 else parse(source), data, None, None
            )
    except UnsupportedProgramError as reason:
        return Outcome.FALLS_BACK, str(reason)
    except bbstan.BBStanError as error:
        return Outcome.DISAGREES, f"raised {error}"
    difference = describe_difference(loaded, points, evaluations)
    agreement = Outcome.AGREES
    if isinstance(loaded, compaction.CompactProgram):
        agreement = Outcome.AGREES_COMPACTED if loaded.compactor.density else Outcome.AGREES_IN_OUTPUTS
    return Outcome.DISAGREES if difference else agreement, difference


def compare_cmdstan(program_count):
    """Map the seeds of this many programs to the difference between CmdStan and the oracle, from one compile."""
    candidates = ((program, evaluate_oracle(program)) for program in map(generate_program, count()))
    eligible = (pair for pair in candidates if pair[1] and not pair[0].has_container_ternary)
    cases = list(islice(eligible, program_count))
    text = render_stan(*(program for program, _ in cases))
    return {
        program.seed: describe_difference(bbstan.Model(text, data, "cmdstan").loaded, points, evaluations)
        for program, (data, points, evaluations) in cases
    }
