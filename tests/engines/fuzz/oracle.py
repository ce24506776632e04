"""Evaluation of a generated program's Python form. Reals are complex, so that a complex step gives the gradient."""

from copy import copy
from typing import NamedTuple

import numpy as np
from engines.fuzz.grammar import BLOCKS, INITIAL_VALUES, LONG_SIZE, OUTPUTS

COMPLEX_STEP = 1e-30
MAX_ITERATIONS = 10_000
MAX_MAGNITUDE = 1e4
"""Above this, rounding errors in a stored value or its derivative could exceed the comparison's tolerance."""


class RejectedError(Exception):
    """The program executed `reject`."""


class NoReferenceError(Exception):
    """Rounding could change the result, or the program exceeds `MAX_ITERATIONS`."""


class Evaluation(NamedTuple):
    log_density: float
    gradient: np.ndarray | None
    """None at a rejected point."""
    outputs: np.ndarray | None
    """Transformed parameters, then generated quantities. None if their blocks reject."""


def generate_data(seed):
    rng = np.random.default_rng(seed)
    reals = {"d": (), "u": 4, "D": (4, 4), "y": LONG_SIZE}
    integers = {"seed": seed, "K": int(rng.integers(1, 5)), "p": rng.integers(1, 5, 4)}
    return integers | {name: rng.uniform(-1, 1, shape)[()] for name, shape in reals.items()}


def check_magnitude(value):
    magnitude = abs(value.real) + abs(value.imag) / COMPLEX_STEP
    if not (magnitude.max() if isinstance(magnitude, np.ndarray) else magnitude) < MAX_MAGNITUDE:
        raise NoReferenceError
    return value


def make_real(value):
    return check_magnitude(np.array(value, dtype=complex)[()])


def make_perturbed_real(value):
    """The step stands for a rounding error, so `check_magnitude` detects a recurrence that amplifies such errors."""
    return make_real(value) + 1j * COMPLEX_STEP


def convert_indices(indices):
    """Stan's 1-based indices as numpy's. Two index arrays select their outer product."""
    if len(indices) == 1:
        return indices[0] - 1
    if all(isinstance(index, np.ndarray) for index in indices):
        return np.ix_(indices[0] - 1, indices[1] - 1)
    return tuple(index - 1 for index in indices)


def store_elements(container, value, *indices):
    container[convert_indices(indices)] = check_magnitude(copy(value))


def is_less(left, right):
    if abs(np.real(left - right)) < 1e-7:
        raise NoReferenceError
    return bool(np.real(left) < np.real(right))


def raise_rejection():
    raise RejectedError


RUNTIME = {
    "np": np,
    "copy": copy,
    "take": lambda container, *indices: container[convert_indices(indices)],
    "store": store_elements,
    "span": lambda first, last: np.arange(first, last + 1),
    "less": is_less,
    "reject": raise_rejection,
    "normal": lambda y, mu, sigma: np.sum(
        -(((y - mu) / sigma) ** 2) / 2 - np.log(sigma * np.sqrt(2 * np.pi))
    ),
}


class Oracle:
    def __init__(self, program, data, make=make_real):
        self.blocks = {}
        for block in BLOCKS:
            initializers = [
                f"{name} = {'copy' if kind == 'int' else 'make'}({INITIAL_VALUES[kind]})"
                for name, kind in OUTPUTS[block].items()
            ]
            self.blocks[block] = compile(
                "\n".join([*initializers, program.blocks[block].python]), block, "exec"
            )
        self.terms, self.iteration_count = [], 0
        self.variables = RUNTIME | data | {"count": self.count_up, "make": make}
        self.variables["increment"] = lambda term: self.terms.append(check_magnitude(np.sum(term)))
        self.variables["target"] = lambda: sum(self.terms)
        exec(program.functions.python, self.variables)
        self.run_block("transformed data")

    def count_up(self, lower, get_upper):
        """Stan evaluates the upper bound of a `for` loop before every iteration."""
        while lower <= get_upper():
            self.iteration_count += 1
            if self.iteration_count > MAX_ITERATIONS:
                raise NoReferenceError
            yield lower
            lower += 1

    def run_block(self, block):
        exec(self.blocks[block], self.variables)
        return np.hstack([check_magnitude(self.variables[name]) for name in OUTPUTS[block]]).real

    def run_transformed_parameters(self, point):
        self.variables.update(x=point[0], z=point[1:])
        return self.run_block("transformed parameters")

    def compute_log_density(self, point):
        self.terms.clear()
        self.run_transformed_parameters(point)
        self.run_block("model")
        last_term = eval("total + x * td_real + np.sin(tp_real) + tp_vector @ td_vector", self.variables)
        return complex(sum(self.terms) + last_term)

    def compute_outputs(self, point):
        try:
            return np.hstack([self.run_transformed_parameters(point), self.run_block("generated quantities")])
        except RejectedError:
            return None


@np.errstate(all="ignore")
def evaluate_program(program, data, points):
    """Return an `Evaluation` for each point. Raises `RejectedError` if the transformed data block rejects."""
    oracle, perturbed_oracle = Oracle(program, data), Oracle(program, data, make_perturbed_real)
    evaluations = []
    for point in points:
        outputs = perturbed_oracle.compute_outputs(point + 1j * COMPLEX_STEP)
        try:
            perturbed_oracle.compute_log_density(point)
            values = np.array(
                [oracle.compute_log_density(point + 1j * COMPLEX_STEP * step) for step in np.eye(5)]
            )
        except RejectedError:
            evaluations.append(Evaluation(-np.inf, None, outputs))
        else:
            evaluations.append(Evaluation(values[0].real, values.imag / COMPLEX_STEP, outputs))
    return evaluations
