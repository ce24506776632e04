"""A regression's density, with the products of its large data matrices done by BLAS.

Stan multiplies by one vector of coefficients at a time, after parsing the matrix from JSON. BLAS multiplies a batch
at once, directly from the array. Stan still evaluates the density, given each product, and its gradient in it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from bbstan.engines.embedded import fast_mode
from bbstan.engines.embedded.library import Bridge, Handle, get_row_addresses
from bbstan.engines.embedded.predictor_rewriting import extract_predictors, is_large_matrix
from bbstan.engines.variants import extract_parameters_block
from bbstan.errors import DataError, EngineError, ProgramError
from bbstan.frontend import Program, Source, parse
from bbstan.numerics.arrays import Floats, Ints

_TILE_SIZE = 8
"""BLAS picks its kernel by shape, so a short batch is padded to this size. A tile costs four single points."""
_MAX_TILED_DIMS = 250_000
"""Longer points are multiplied one at a time, to limit memory."""


class RewrittenProgram(Protocol):
    """The part of `EmbeddedProgram` that evaluates the rewritten program."""

    dims: int
    warning: str

    def get_evaluator(self, jacobian: bool) -> Handle | Bridge: ...

    def run_batch(
        self, evaluate_rows: Callable[[slice], None], count: int, can_use_threads: bool
    ) -> None: ...


class Product(NamedTuple):
    matrix: Floats
    coefficients: slice
    """Their coordinates in a point of the original program."""
    predictor: slice
    """The product's coordinates in a point of the rewritten program."""


@dataclass(frozen=True)
class PredictorDensity:
    """A point of the `rewritten` program is the predictors, followed by a point of the original."""

    rewritten: RewrittenProgram
    products: list[Product]
    is_batch_invariant: bool
    """True if a point's result must be bitwise independent of the other points in its batch."""
    covers_program: bool
    """True if the original need not be loaded for validation: it has no derived outputs and gives no warning."""

    @property
    def dims(self) -> int:
        return self.rewritten.dims - self.products[-1].predictor.stop

    @cached_property
    def can_collapse(self) -> bool:
        """True if stanli's fast mode may speed up the original program."""
        return any(fast_mode.can_collapse(product.matrix) for product in self.products)

    def choose_tile_size(self, count: int) -> int:
        """Return the number of points to multiply at once, for a batch of `count` points."""
        is_short = count < _TILE_SIZE and not self.is_batch_invariant
        return 1 if is_short or self.rewritten.dims > _MAX_TILED_DIMS else _TILE_SIZE

    @np.errstate(all="ignore")
    def evaluate_batch(
        self, points: Floats, rows: Ints, jacobian: bool, tile_size: int, values: Floats, gradients: Floats
    ) -> None:
        """Write the log density at `points[rows]` into `values`, and as much of its gradient as `gradients` takes."""
        loaded, keep = self.rewritten.get_evaluator(jacobian), gradients.shape[1]
        offset = self.products[-1].predictor.stop
        inputs, input_gradients = np.zeros((2, tile_size, self.rewritten.dims))
        sources, results = get_row_addresses(inputs), get_row_addresses(input_gradients)
        for start in range(0, len(rows), tile_size):
            tile_slice, count = slice(start, start + tile_size), min(tile_size, len(rows) - start)
            inputs[:count, offset:] = points[rows[tile_slice]]
            for matrix, coefficients, predictor in self.products:
                np.matmul(inputs[:, offset:][:, coefficients], matrix.T, out=inputs[:, predictor])
            loaded.log_densities(
                sources[:count], get_row_addresses(values[tile_slice]), results[:count] if keep else None
            )
            for matrix, coefficients, predictor in self.products if keep else ():
                input_gradients[:, offset:][:, coefficients] += input_gradients[:, predictor] @ matrix
            gradients[tile_slice] = input_gradients[:count, offset : offset + keep]


def create_predictor_density(
    program_or_source: Program | Source,
    data: Mapping[str, Any],
    load: Callable[[Source], RewrittenProgram],
    is_batch_invariant: bool,
) -> PredictorDensity | None:
    """Return None if there is no large product, or if loading fails. Loading the original then gives the error."""
    if not any(map(is_large_matrix, data.values())):
        return None
    try:
        program = program_or_source if isinstance(program_or_source, Program) else parse(program_or_source)
        if not (extracted := extract_predictors(program, data)):
            return None
        products, offset = [], 0
        for name, coefficients in extracted.products:
            rows, columns = data[name].shape
            first = load(Source.from_text(extract_parameters_block(program, before=coefficients))).dims
            products.append(Product(data[name], slice(first, first + columns), slice(offset, offset + rows)))
            offset += rows
        rewritten = load(extracted.source)
    except (DataError, EngineError, ProgramError):
        return None
    return PredictorDensity(
        rewritten,
        products,
        is_batch_invariant,
        covers_program=not (program.has_derived_outputs or rewritten.warning),
    )
