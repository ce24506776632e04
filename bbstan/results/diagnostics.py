"""Diagnostics as records. Code tests a diagnostic's `code`; it becomes a sentence only when it is printed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np

from bbstan.runtime.formatting import join_with_and

_NEGLIGIBLE_MASS = 0.005
"""The posterior probability that other modes may hold before an approximation at one mode is flagged."""


class Severity(StrEnum):
    INFO = "info"
    """It describes the run, or reports a check that passed."""
    WARNING = "warning"
    """A check failed, so the result may mislead."""
    ERROR = "error"
    """A check failed, so all or part of the result is missing."""


@dataclass(frozen=True)
class Diagnostic:
    """The outcome of one check, or one fact about a run. `str` gives its message.

    Attributes
    ----------
    code : str
        A stable identifier, such as ``"nuts.r_hat"``.
    severity : Severity
    template : str
        A literal for `str.format`, with the fields `value`, `threshold`, `causes` and the keys of `details`.
        Variable text belongs in `details`, where braces need no escaping.
    value, threshold : float, optional
        The measurement, and the limit that it was compared with.
    details : mapping
        Other numbers, strings or lists of names. A list prints as "a, b and c".
    causes : tuple of Diagnostic
        The diagnostics that this one summarises. They print with semicolons between them.

    Examples
    --------
    >>> str(Diagnostic("nuts.r_hat", Severity.WARNING, "R-hat is {value:.2f}", value=1.2, threshold=1.01))
    'R-hat is 1.20'
    """

    code: str
    severity: Severity
    template: str = field(repr=False, compare=False)
    value: float | None = None
    threshold: float | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    causes: tuple[Diagnostic, ...] = ()

    def __str__(self) -> str:
        details = {
            name: join_with_and(detail) if isinstance(detail, list) and detail else detail
            for name, detail in self.details.items()
        }
        causes = "; ".join(map(str, self.causes))
        return self.template.format(value=self.value, threshold=self.threshold, causes=causes, **details)

    @property
    def is_problem(self) -> bool:
        return self.severity != Severity.INFO

    @staticmethod
    def from_text(code: str, severity: Severity, text: str) -> Diagnostic:
        """Wrap a finished message, such as an exception's or a model's description."""
        return Diagnostic(code, severity, text.replace("{", "{{").replace("}", "}}"))

    def to_record(self) -> dict[str, Any]:
        """Convert to the saved schema. It holds the message, so a file does not depend on any template."""
        return {
            "code": self.code,
            "severity": self.severity.value,
            "message": str(self),
            "value": self.value,
            "threshold": self.threshold,
            "details": self.details,
            "causes": [cause.to_record() for cause in self.causes],
        }

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> Diagnostic:
        message = Diagnostic.from_text(record["code"], Severity(record["severity"]), record["message"])
        return Diagnostic(
            code=message.code,
            severity=message.severity,
            template=message.template,
            value=record["value"],
            threshold=record["threshold"],
            details=record["details"],
            causes=tuple(map(Diagnostic.from_record, record["causes"])),
        )


def find_diagnostic(diagnostics: Iterable[Diagnostic], code: str) -> Diagnostic | None:
    """Return the first diagnostic with this `code`, searching `diagnostics` and their causes depth first."""
    for diagnostic in diagnostics:
        if match := diagnostic if diagnostic.code == code else find_diagnostic(diagnostic.causes, code):
            return match
    return None


class DiagnosedResult:
    """A result that carries diagnostics."""

    @property
    def diagnostic_records(self) -> list[Diagnostic]:
        """The checks and the facts about the result. An approximation's last is the evidence on it."""
        return []

    @property
    def notes(self) -> list[str]:
        """The messages of `diagnostic_records`."""
        return [str(diagnostic) for diagnostic in self.diagnostic_records]

    def find_diagnostic(self, code: str) -> Diagnostic | None:
        """Return the first of `diagnostic_records`, or of their causes, that has this `code`."""
        return find_diagnostic(self.diagnostic_records, code)


def wrap_notes(code: str, notes: Iterable[str]) -> list[Diagnostic]:
    """Wrap the informative sentences of a lower layer, such as a weighted model's description."""
    return [Diagnostic.from_text(code, Severity.INFO, note) for note in notes]


def summarize_evidence(checks: Iterable[Diagnostic]) -> Diagnostic:
    """Combine the checks of an approximation into the line that ends its summary."""
    causes = tuple(checks)
    if any(check.is_problem for check in causes):
        template = "Evidence: {causes}. This may be far from the posterior: check it with compare."
        return Diagnostic("evidence", Severity.WARNING, template, causes=causes)
    return Diagnostic("evidence", Severity.INFO, "Evidence: {causes}.", causes=causes)


def check_other_modes(log_masses: Sequence[float]) -> Diagnostic:
    """Report the mass outside the mode that a method used, from each mode's Laplace log mass, that mode first."""
    if len(log_masses) < 2:
        return Diagnostic(
            "other_modes", Severity.INFO, "no other mode seen", 0.0, _NEGLIGIBLE_MASS, {"count": 0}
        )
    other_mass = 1 - float(np.exp(log_masses[0] - np.logaddexp.reduce(log_masses)))
    template = "{count} other modes seen" if len(log_masses) > 2 else "1 other mode seen"
    if other_mass > _NEGLIGIBLE_MASS:
        severity, template = Severity.WARNING, template + ", with roughly {value:.0%} of the mass"
    else:
        severity, template = Severity.INFO, template + ", with next to no mass"
    details = {"count": len(log_masses) - 1}
    return Diagnostic("other_modes", severity, template, other_mass, _NEGLIGIBLE_MASS, details)
