"""The user's options that define one observation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bbstan.analysis.observations.outcomes import ObservationSpec
from bbstan.errors import ArgumentError
from bbstan.runtime.validation import validate_choice


@dataclass(frozen=True)
class ObservationOptions:
    """What counts as one observation, where the program and its data leave it ambiguous.

    Every method that reweights observations takes these options. An error names the one that it needs.

    Parameters
    ----------
    outcome : str or list of str, optional
        The observed variables. Densities of other data then count as prior.
    weight_variable : str, optional
        A data vector by which the program multiplies each row's log likelihood. It takes the place of automatic
        weighting. Values that the data give it, such as survey weights, are multiplied by the random weights.
    paired : bool, optional
        For several outcomes that nothing in the program ties together. True: row n of each describes the same
        unit, as before and after a treatment, so they share a weight. False: they are independent samples.
    unit : {"row", "count"}, optional
        For rows that hold counts or series. "row": each row is one observation, as with survey weights.
        "count": each trial, counted case or element is one, as in a frequency table.
    effects : list of str, optional
        The parameters to integrate out, so that the groups of a multilevel model are the observations.
        An empty list integrates out nothing.
    """

    outcome: str | Sequence[str] | None = None
    weight_variable: str | None = None
    paired: bool | None = None
    unit: str | None = None
    effects: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        # A frozen dataclass can normalise its own fields only through `object`.
        object.__setattr__(self, "outcome", _to_name_list("outcome", self.outcome) or None)
        object.__setattr__(self, "effects", _to_name_list("effects", self.effects))
        if isinstance(self.paired, bool | np.bool_):
            object.__setattr__(self, "paired", bool(self.paired))
        elif self.paired is not None:
            raise ArgumentError(f"paired must be True or False, not {self.paired!r}.")
        if self.unit is not None:
            validate_choice("unit", self.unit, ("row", "count"))
        if self.weight_variable is None:
            return
        if not isinstance(self.weight_variable, str):
            raise ArgumentError(
                f"weight_variable must be the name of a data vector, not a {type(self.weight_variable).__name__}."
            )
        for name in ("outcome", "paired"):
            if getattr(self, name) is not None:
                raise ArgumentError(
                    f"Give {name} or weight_variable, not both: the program's own weights determine the outcome."
                )

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "ObservationOptions":
        """Return the options among a result's `settings`."""
        return cls(**{field.name: settings.get(field.name) for field in fields(cls)})

    def to_spec(self, refuses_ambiguity: bool = True) -> ObservationSpec:
        """Return the options that the analysis of the likelihood reads."""
        return ObservationSpec(tuple(self.outcome or ()), self.paired, self.unit, refuses_ambiguity)

    @property
    def settings(self) -> dict[str, Any]:
        """The options as keyword arguments, for a result's `settings`."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _to_name_list(option: str, value: Any) -> list[str] | None:
    if value is None:
        return None
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"{option} must be a variable's name or a list of names, not {value!r}.")
    return list(dict.fromkeys(names))
