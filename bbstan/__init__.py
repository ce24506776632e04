"""Is this cheap approximation to my Stan posterior a free lunch?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bbstan.errors import BBStanError

if TYPE_CHECKING:
    from bbstan.inference.bagged import bagged
    from bbstan.inference.bootstrap import bootstrap, bootstrap_statistic, weighted_program
    from bbstan.inference.comparison import Comparison, compare
    from bbstan.inference.fits import read_fit
    from bbstan.inference.influential import InfluentialObservations, find_influential_observations
    from bbstan.inference.jackknife import jackknife
    from bbstan.inference.laplace import laplace
    from bbstan.inference.loading import load
    from bbstan.inference.model_comparison import ModelComparison, compare_models
    from bbstan.inference.multimodal import multimodal
    from bbstan.inference.nuts import sample
    from bbstan.inference.prior_sensitivity import PriorSensitivity, check_prior_sensitivity
    from bbstan.inference.variational import variational
    from bbstan.model.bijector import Bijector
    from bbstan.model.function import FunctionModel
    from bbstan.model.stan import Model
    from bbstan.results.draws import Draws

__version__ = "0.3.0"
__all__ = [
    "BBStanError",
    "Bijector",
    "Comparison",
    "Draws",
    "FunctionModel",
    "InfluentialObservations",
    "Model",
    "ModelComparison",
    "PriorSensitivity",
    "bagged",
    "bootstrap",
    "bootstrap_statistic",
    "check_prior_sensitivity",
    "compare",
    "compare_models",
    "find_influential_observations",
    "jackknife",
    "laplace",
    "load",
    "multimodal",
    "read_fit",
    "sample",
    "variational",
    "weighted_program",
]

# Loaded on first use, so that `bbstan --help` answers at once.
_MODULES = {
    "Bijector": "model.bijector",
    "Draws": "results.draws",
    "read_fit": "inference.fits",
    "load": "inference.loading",
    "jackknife": "inference.jackknife",
    "Model": "model.stan",
    "bootstrap_statistic": "inference.bootstrap",
    "bagged": "inference.bagged",
    "bootstrap": "inference.bootstrap",
    "weighted_program": "inference.bootstrap",
    "sample": "inference.nuts",
    "laplace": "inference.laplace",
    "variational": "inference.variational",
    "multimodal": "inference.multimodal",
    "compare": "inference.comparison",
    "Comparison": "inference.comparison",
    "FunctionModel": "model.function",
    "ModelComparison": "inference.model_comparison",
    "compare_models": "inference.model_comparison",
    "InfluentialObservations": "inference.influential",
    "find_influential_observations": "inference.influential",
    "PriorSensitivity": "inference.prior_sensitivity",
    "check_prior_sensitivity": "inference.prior_sensitivity",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'bbstan' has no attribute {name!r}")
    return getattr(import_module(f"bbstan.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
