"""The pooled draws of the bags, with each bag's diagnostics."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bbstan.model.weighted.weights import RandomWeights
from bbstan.numerics.arrays import Bools, Floats, Ints
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import Draws, get_fields
from bbstan.results.storage import ResultRecord
from bbstan.results.weight_records import decode_random_weights, encode_weights
from bbstan.runtime.validation import validate_integer


def decompose_variance(values: Floats, bag_of_draw: Ints) -> tuple[Floats, Floats]:
    """Return the mean of the bags' variances, and the variance of their means."""
    bags = np.split(values, np.flatnonzero(np.diff(bag_of_draw)) + 1)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NaN columns warn.
        within = np.nanmean([np.nanvar(draws, axis=0) for draws in bags], axis=0)
        return within, np.nanvar([np.nanmean(draws, axis=0) for draws in bags], axis=0, ddof=1)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaggedDraws(Draws):
    """Draws from the posteriors of reweighted data, one bag after another.

    Attributes
    ----------
    bag : ndarray
        The bag of each draw, counted from 0.
    converged, retried, r_hat, divergences : ndarray
        For each bag: whether its last run passed the checks, whether it needed more than one, and that run's
        largest split R-hat and divergent transitions.
    full_data_converged : bool
        False if the chains on the unweighted data disagreed. The bags are then not retried.
    """

    bag: Ints
    converged: Bools
    retried: Bools
    r_hat: Floats
    divergences: Ints
    full_data_converged: bool
    scheme: RandomWeights
    weighting_diagnostics: Sequence[Diagnostic]
    """The description of what was weighted."""

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "bagged",
            "bag": self.bag,
            "converged": self.converged,
            "retried": self.retried,
            "r_hat": self.r_hat,
            "divergences": self.divergences,
            "full_data_converged": self.full_data_converged,
            "weights": encode_weights(self.scheme),
            "diagnostics": [diagnostic.to_record() for diagnostic in self.weighting_diagnostics],
        }

    @staticmethod
    def from_record(record: ResultRecord) -> BaggedDraws:
        return BaggedDraws(
            **get_fields(Draws.from_record(record)),
            bag=record["bag"],
            converged=record["converged"],
            retried=record["retried"],
            r_hat=record["r_hat"],
            divergences=record["divergences"],
            full_data_converged=record["full_data_converged"],
            scheme=decode_random_weights(record["weights"]),
            weighting_diagnostics=list(map(Diagnostic.from_record, record["diagnostics"])),
        )

    def weights(self, bag: int | None = None) -> Floats:
        """The weights behind the bags.

        Parameters
        ----------
        bag : int, optional
            One bag, counted from 0. By default all.

        Returns
        -------
        ndarray
            Of shape (observations,) for one bag, else (bags, observations).

        Examples
        --------
        >>> fit.weights(0).mean()
        """
        if bag is None:
            return self.scheme.get_rows(0, len(self.converged))
        bag = validate_integer("bag", bag, 0, len(self.converged) - 1)
        return self.scheme.get_rows(bag, bag + 1)[0]

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        """Counts over the bags, and the worst R-hat of any."""
        return {
            "bags": len(self.converged),
            "retried": int(self.retried.sum()),
            "unconverged": int((~self.converged).sum()),
            "divergences": int(self.divergences.sum()),
            "r_hat": float(self.r_hat.max()),
        }

    @property
    def problems(self) -> list[str]:
        """The checks that fail, in words."""
        return list(map(str, self._check_convergence().causes))

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        return [*self.weighting_diagnostics, self._describe_sd_error(), self._check_convergence()]

    def _check_convergence(self) -> Diagnostic:
        counts, causes = self.diagnostics, []
        if not self.full_data_converged:
            template = "the chains on the full data disagree, so no bag was retried"
            causes.append(Diagnostic("bagged.full_data", Severity.WARNING, template))
        if counts["unconverged"]:
            template = "{value} of {bags} bags did not converge"
            causes.append(
                Diagnostic("bagged.unconverged", Severity.WARNING, template, counts["unconverged"], 0, counts)
            )
        if failed_count := len(np.unique(self.bag[np.isnan(self.values[:, 0])])):
            template = "{value} could not start, and their rows are NaN"
            causes.append(Diagnostic("bagged.failed_start", Severity.ERROR, template, failed_count, 0))
        if causes:
            template = (
                "Bagging failed its checks: {causes}. Their draws stay in the pool, since leaving them out would bias "
                "it, so do not rely on these numbers. Check the posterior itself with `sample`."
            )
            return Diagnostic("bagged.convergence", Severity.WARNING, template, causes=tuple(causes))
        template = "All {bags} bags converged; {retried} needed a longer run"
        template += ", and {divergences:,} transitions diverged." if counts["divergences"] else "."
        return Diagnostic("bagged.convergence", Severity.INFO, template, details=counts)

    def _describe_sd_error(self) -> Diagnostic:
        within, between = decompose_variance(self.values[:, : self.parameter_count], self.bag)
        with np.errstate(invalid="ignore"):
            largest_share = np.fmax.reduce(between / (within + between), initial=0.0)
        # A variance from B values has a relative error of sqrt(2 / (B - 1)), and its root has half of that.
        relative_error = largest_share / np.sqrt(2 * (len(self.converged) - 1))
        template = (
            "sd is wider than the posterior's by design: about 1.4 times if the model is right. "
            "Other bags could change it by about {value:.0%}, which more bags would reduce."
        )
        return Diagnostic("bagged.sd_error", Severity.INFO, template, max(relative_error, 0.01))

    def _compute_precision_columns(self, indices: list[int], sds: Floats) -> dict[str, Floats]:
        """The bags are independent, but the draws of one bag are not."""
        within, between = decompose_variance(self.values[:, indices], self.bag)
        return {
            "mcse": np.sqrt(between / len(self.converged)),
            "within_sd": np.sqrt(within),
            "between_sd": np.sqrt(between),
        }
