"""A variational fit, with its trace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from bbstan.inference.gaussian_draws import GaussianDraws
from bbstan.numerics.arrays import Floats, Ints
from bbstan.results.diagnostics import Diagnostic, Severity
from bbstan.results.draws import get_fields
from bbstan.results.storage import ResultRecord

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class VariationalDraws(GaussianDraws):
    """Draws from a variational fit, with the trace of its optimisation."""

    converged: bool
    change: float
    """The change of the fit in its last convergence test, in sds."""
    elbos: Floats
    rejections: Ints

    def to_record(self) -> ResultRecord:
        return super().to_record() | {
            "kind": "variational",
            "converged": self.converged,
            "change": self.change,
            "elbos": self.elbos,
            "rejections": self.rejections,
        }

    @staticmethod
    def from_record(record: ResultRecord) -> VariationalDraws:
        return VariationalDraws(
            **get_fields(GaussianDraws.from_record(record)),
            converged=record["converged"],
            change=record["change"],
            elbos=record["elbos"],
            rejections=record["rejections"],
        )

    @property
    def trace(self) -> pd.DataFrame:
        """For each step, the ELBO on its batch (up to Stan's constant) and how many points had zero density."""
        import pandas as pd

        steps = pd.RangeIndex(1, len(self.elbos) + 1, name="step")
        return pd.DataFrame({"elbo": self.elbos, "rejected": self.rejections}, index=steps)

    @property
    def diagnostics(self) -> Mapping[str, Any]:
        convergence = {"converged": self.converged, "steps": len(self.elbos), "change": self.change}
        return {**convergence, **super().diagnostics}

    @property
    def heading(self) -> str:
        algorithm = f"{self.method} ({self.settings['algorithm']}, {self.settings['family']})"
        return algorithm + super().heading.removeprefix(self.method)

    def _list_checks(self) -> list[Diagnostic]:
        if self.converged:
            return super()._list_checks()
        failure = Diagnostic("variational.not_converged", Severity.WARNING, "the fit did not converge")
        return [failure, *super()._list_checks()]

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        steps = "1 step" if len(self.elbos) == 1 else "{steps:,} steps"
        if self.converged:
            severity, template = Severity.INFO, f"Converged in {steps}."
        else:
            change = ": it still moves by {value:.2g} sds" if self.change < float("inf") else ""
            advice = "Leave out steps" if self.settings["steps"] else "Raise max_steps or batch"
            severity, template = (
                Severity.WARNING,
                f"The fit did not converge in {steps}{change}. {advice}, or use sample.",
            )
        details = {"steps": len(self.elbos)}
        convergence = Diagnostic("variational.convergence", severity, template, self.change, details=details)
        return [convergence, *super().diagnostic_records]
