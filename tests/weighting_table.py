"""A small table, programs over it, and their gradients on stanli."""

import re

import numpy as np
import stanli

import bbstan.engines.embedded.engine  # noqa: F401 (switches off a faulty pass of stanli)
from bbstan.analysis.program_analysis import ProgramAnalyzer
from bbstan.frontend import Source, parse
from bbstan.frontend.printer import format_expression
from bbstan.model.weighted.options import ObservationOptions
from bbstan.transforms.weighting.program import build_weighted_program

DATA = {
    "N": "int N;",
    "K": "int K;",
    "J": "int J;",
    "U": "real U;",
    "prior_only": "int prior_only;",
    "m0": "vector[K] m0;",
    "level": "vector[J] level;",
    "x": "vector[N] x;",
    "y": "vector[N] y;",
    "z": "array[N] real z;",
    "r": "row_vector[N] r;",
    "t": "vector[N] t;",
    "u": "vector[N] u;",
    "k": "array[N] int k;",
    "d": "array[N] int d;",
    "c": "array[N] int c;",
    "g": "array[N] int g;",
    "X": "matrix[N, K] X;",
    "Y": "matrix[N, K] Y;",
    "V": "array[N] vector[K] V;",
    "S": "array[N] vector[K] S;",
    "A": "array[N, K] int A;",
}
PARAMETERS = {
    "a": "real a;",
    "b": "vector[K] b;",
    "s": "real<lower=0> s;",
    "p": "real<lower=0, upper=1> p;",
    "mu": "ordered[2] mu;",
    "e": "vector[J] e;",
    "B": "matrix[K, 3] B;",
    "L": "cholesky_factor_corr[K] L;",
}
FIXED = {"K": 2, "J": 3, "U": 4.0, "prior_only": 0, "m0": [0.5, -1.0], "level": [0.3, 1.0, 2.0]}


class Table:
    row_count = 7

    def __init__(self):
        rng, n = np.random.default_rng(3), self.row_count
        self.columns = {
            **{name: rng.normal(size=n) for name in "xyzr"},
            **{name: rng.normal(size=(n, 2)) for name in "XYV"},
            "t": rng.uniform(0.2, 3, n),
            "u": rng.uniform(0.1, 0.9, n),
            "k": np.array([2, 0, 1, 4, 0, 3, 1]),
            "d": np.array([1, 0, 0, 1, 1, 0, 1]),
            "c": np.array([3, 1, 2, 2, 1, 3, 1]),
            "g": np.array([2, 3, 1, 1, 3, 2, 2]),
            "S": rng.dirichlet([2, 2], n),
            "A": rng.integers(0, 4, (n, 2)),
        }

    def create_data(self, repeats=1):
        columns = {name: np.repeat(values, repeats, axis=0) for name, values in self.columns.items()}
        return {
            "N": len(columns["y"]),
            **{name: np.array(value)[()] for name, value in FIXED.items()},
            **columns,
        }

    @staticmethod
    def create_program(model, functions="", prepare="", transform="", data="", parameters=""):
        """Return a program that declares the standard variables that these blocks mention."""
        words = set(re.findall(r"\w+", " ".join([model, prepare, transform]))) | {"N", "K", "J"}
        blocks = {
            "functions": functions,
            "data": "\n".join([*(line for name, line in DATA.items() if name in words), data]),
            "transformed data": prepare,
            "parameters": "\n".join(
                [*(line for name, line in PARAMETERS.items() if name in words), parameters]
            ),
            "transformed parameters": transform,
            "model": model,
        }
        return "\n".join(f"{name} {{\n{body}\n}}" for name, body in blocks.items() if body)

    def analyze_text(self, text, data=None, outcome=None, **options):
        return analyze_program(parse(Source.from_text(text)), data or self.create_data(), outcome, **options)

    @staticmethod
    def compute_gradient(text, data, weights=()):
        """Return the gradient at a fixed point in all parameters except the weights, which come last."""
        model = stanli.Model(
            stan_code=text, data={name: np.asarray(value).tolist() for name, value in data.items()}
        )
        point = 0.4 * np.sin(1.0 + np.arange(model.n_unconstrained - len(weights)))
        value, gradient = model.log_prob_grad(np.concatenate([point, weights]))
        assert np.isfinite(value)
        return gradient[: len(point)]


TABLE = Table()


def analyze_program(program, data, outcome=None, **options):
    spec = ObservationOptions(outcome, **options).to_spec()
    return ProgramAnalyzer(program, data).find_observations(spec)


def print_weighted(analysis, weight_input, weights_prior=False):
    return build_weighted_program(analysis, weight_input, weights_prior).text


def format_weight_count(analysis):
    return " + ".join(format_expression(group.size) for group in analysis.groups)
