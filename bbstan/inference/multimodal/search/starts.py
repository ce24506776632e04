"""Starting points that are derived from known peaks or from reweighted data."""

from contextlib import suppress
from copy import copy
from typing import NamedTuple

import numpy as np

from bbstan.errors import OPTIONAL_STEP_ERRORS
from bbstan.inference.bootstrap.optima.planning import plan_job
from bbstan.inference.bootstrap.optima.workers import fit_all_draws
from bbstan.inference.multimodal.search.peaks import Peak, Start, StartKind
from bbstan.model.base import BaseModel
from bbstan.model.bijector import Bijector
from bbstan.model.marginal.exact import ExactMarginal
from bbstan.model.marginal.weighted import build_grouped_model
from bbstan.model.stan import Model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.model.weighted.weights import create_weight_scheme
from bbstan.numerics.arrays import Bools, Floats
from bbstan.numerics.optimization import Mode, ModeSearch
from bbstan.runtime.console import suppress_messages


class _StartSettings(NamedTuple):
    """The distributions of the starts. They affect how soon a mode is found, and not its estimated mass."""

    symmetry_probability: float = 0.55
    """That a start from a known peak is a symmetric image, if the peak has one."""
    translation_probability: float = 0.5
    """That it is otherwise translated by the difference of two other peaks, and not perturbed."""
    joint_probability: float = 0.5
    joint_log10_sds: tuple[float, float] = (0.3, 2)
    single_log10_sds: tuple[float, float] = (0.5, 2.5)
    """A perturbation is of 2 to 100 sds in all coordinates, or else of 3 to 300 sds in one."""
    relabel_probability: float = 0.55
    """That a symmetry permutes labels, and does not change signs."""
    whole_variable_probability: float = 0.5
    reflection_probability: float = 0.7
    """A reflection negates whole variables or else one slice of each, and includes each with the second probability."""
    swap_probability: float = 0.15
    random_sign_probability: float = 0.1
    """That an image ignores the declarations, and swaps two coordinates or randomises every sign."""


_SETTINGS = _StartSettings()


def draw_starts_from_peaks(
    bijector: Bijector, peaks: list[Peak], count: int, rng: np.random.Generator
) -> list[Start]:
    """Derive starts from each peak in turn: by a symmetry, a translation or a perturbation."""
    if not peaks:
        return []
    parents = [peaks[index % len(peaks)] for index in range(count)]
    points = np.array([parent.mode.point for parent in parents])
    images = _Symmetries(bijector, peaks[0].mode).draw_images(points, rng)
    is_distinct = np.isfinite(images).all(axis=1) & ~np.isclose(images, points).all(axis=1)
    starts = []
    for parent, image, has_image in zip(parents, images, is_distinct, strict=True):
        if has_image and rng.random() < _SETTINGS.symmetry_probability:
            starts.append(Start(image, StartKind.DERIVED, parent))
        elif len(peaks) > 2 and rng.random() < _SETTINGS.translation_probability:
            # If blocks of parameters are independent, the modes form a lattice.
            others = [peak.mode.point for peak in peaks if peak is not parent]
            tail, head = rng.choice(len(others), 2, replace=False)
            starts.append(Start(parent.mode.point + others[head] - others[tail], StartKind.PERTURBED, parent))
        else:
            starts.append(Start(_perturb_mode(parent.mode, rng), StartKind.PERTURBED, parent))
    return starts


def _perturb_mode(mode: Mode, rng: np.random.Generator) -> Floats:
    dims = len(mode.point)
    if rng.random() < _SETTINGS.joint_probability:
        return mode.point + 10 ** rng.uniform(*_SETTINGS.joint_log10_sds) * mode.scale @ rng.normal(size=dims)
    axis = np.arange(dims) == rng.integers(dims)
    return mode.point + 10 ** rng.uniform(*_SETTINGS.single_log10_sds) * rng.normal() * mode.sds * axis


class _Symmetries:
    """The relabellings and sign changes that the declarations allow. The density need not be invariant to them."""

    def __init__(self, bijector: Bijector, mode: Mode) -> None:
        self._bijector, values = bijector, bijector.forward(mode.point)
        flat_indices = np.arange(len(values))
        # For each variable, the indices of its elements among the flat values. Tuples and complex numbers are skipped.
        variables = bijector.variables(flat_indices.astype(float)).values()
        self._variables = [indices.astype(int) for indices in variables if indices.dtype.kind == "f"]
        self._axis_sizes = sorted({size for indices in self._variables for size in indices.shape}) or [1]
        negated = [np.where(np.isin(flat_indices, indices), -values, values) for indices in self._variables]
        is_signed = np.isfinite(bijector.unconstrain(np.reshape(negated, (-1, len(values))))).all(axis=1)
        self._signed_variables = [self._variables[index] for index in np.flatnonzero(is_signed)]

    def draw_images(self, points: Floats, rng: np.random.Generator) -> Floats:
        """Apply a random symmetry to each point. An image may be NaN, or equal to its point."""
        values = self._bijector.forward(points)
        for row in values:
            size = int(rng.choice(self._axis_sizes))
            if size > 1 and rng.random() < _SETTINGS.relabel_probability:
                self._permute_labels(row, size, rng)
            else:
                self._change_signs(row, size, rng)
        images = self._bijector.unconstrain(values)
        for image, point, uniform in zip(images, points, rng.random(len(points)), strict=True):
            if uniform < _SETTINGS.swap_probability:
                image[:] = _swap_coordinates(point, self._bijector.nonlinear_mask, rng)
            elif uniform < _SETTINGS.swap_probability + _SETTINGS.random_sign_probability:
                image[:] = point * rng.choice([-1, 1], len(point))
        return images

    def _permute_labels(self, values: Floats, size: int, rng: np.random.Generator) -> None:
        """Apply one permutation to every axis of length `size`, in place, as for the components of a mixture."""
        order = rng.permutation(size)
        for indices in self._variables:
            for axis in np.flatnonzero(np.equal(indices.shape, size)):
                values[indices] = values[indices.take(order, axis)]

    def _change_signs(self, values: Floats, size: int, rng: np.random.Generator) -> None:
        """Negate most signed variables, or one slice of each, in place, as for the loadings of a factor model."""
        is_whole, position = rng.random() < _SETTINGS.whole_variable_probability, rng.integers(size)
        for indices in self._signed_variables:
            if rng.random() < _SETTINGS.reflection_probability and (is_whole or size in indices.shape):
                values[indices if is_whole else indices.take(position, indices.shape.index(size))] *= -1


def _swap_coordinates(point: Floats, bounded: Bools, rng: np.random.Generator) -> Floats:
    """Swap two bounded and two unbounded coordinates, for labels that are separate variables such as mu1 and mu2."""
    point = point.copy()
    for coordinates in (np.flatnonzero(bounded), np.flatnonzero(~bounded)):
        pair = rng.permutation(coordinates)[:2]
        point[pair] = point[pair[::-1]]
    return point


def find_bootstrap_optima(
    model: BaseModel, search: ModeSearch, draws: int, seed: int, inits: list | None = None
) -> Floats:
    """Return the optima under reweighted data, or none if the bootstrap fails or would need a compile.

    Each draw starts from every entry of `inits`, or else from one random point. The modes of `search` precondition it.
    Reweighting changes the basins of attraction, so these optima can start a search for further modes.
    """
    no_optima, effects = np.empty((0, model.dims)), []
    if isinstance(model, ExactMarginal):
        effects, model = list(model.marginal.effects), model.marginal.joint
    if not isinstance(model, Model):
        return no_optima
    with suppress(*OPTIONAL_STEP_ERRORS), suppress_messages():
        pinned = copy(model.select_fastest_engine())
        if pinned.capabilities.in_process:
            pinned.requested_engine = (
                pinned.engine
            )  # An engine that is requested never falls back to CmdStan.
            options, restarts = ObservationOptions(effects=effects), len(inits or [None])
            weighted = build_grouped_model(pinned, options, jacobian=True, for_optima=True)
            scheme = create_weight_scheme("dirichlet", weighted.units, seed)
            job, _ = plan_job(weighted, scheme, 1.0, restarts, inits, seed, search=search)
            points = fit_all_draws(job, weighted.model, scheme, draws, restarts, inits).points
            return points[np.isfinite(points).all(axis=1)]
    return no_optima
