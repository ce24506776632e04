"""The errors for group effects that cannot be integrated out."""

from collections.abc import Sequence

from bbstan.errors import UnsupportedModelError

ALTERNATIVES = (
    "Use `jackknife` for robust errors, or `sample` for the posterior. To integrate out only some "
    "parameters, name them in effects=. effects=[] selects the joint optimum."
)


class NotIntegrableError(UnsupportedModelError):
    """The program has group effects, named in `effects`, that cannot be integrated out."""

    def __init__(self, message: str, effects: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.effects = tuple(effects)

    def copy_without_traceback(self) -> "NotIntegrableError":
        """Return an equal error. `copy.copy` keeps the traceback once Dask has installed tblib's pickling support."""
        return type(self)(str(self), self.effects)


class NoIndependentGroupsError(NotIntegrableError):
    """The effects connect all observations, as crossed effects and the coefficients of a spline do."""

    @classmethod
    def from_clause(cls, clause: str, effects: Sequence[str]) -> "NoIndependentGroupsError":
        """`clause` starts the message, and ends with the names of `effects`."""
        return cls(
            f"{clause}, which {'falls' if len(effects) == 1 else 'fall'} into no independent groups. This happens "
            "with crossed effects, splines, shrinkage priors, time series, spatial terms and latent Gaussian "
            "processes, and wherever one term, such as a user-defined density of a whole vector, reads the effects "
            f"of many groups. The joint optimum of such effects and their scale is not an estimate. {ALTERNATIVES}",
            effects,
        )
