"""`load`: from a saved file to the result class of its kind."""

from os import PathLike
from typing import Any

from bbstan.inference.bagged import BaggedDraws
from bbstan.inference.bootstrap import BootstrapDraws, StatisticDraws
from bbstan.inference.gaussian_draws import GaussianDraws
from bbstan.inference.jackknife import JackknifeDraws
from bbstan.inference.laplace import MarginalGaussianDraws
from bbstan.inference.multimodal import MarginalMultimodalDraws, MultimodalDraws
from bbstan.inference.nuts import NutsDraws
from bbstan.inference.variational import VariationalDraws
from bbstan.results.draws import Draws
from bbstan.results.predictions import PredictionDraws
from bbstan.results.storage import ResultRecord, read_result

_DRAWS_CLASSES: dict[str, type[Draws]] = {
    "draws": Draws,
    "prediction": PredictionDraws,
    "nuts": NutsDraws,
    "jackknife": JackknifeDraws,
    "bootstrap": BootstrapDraws,
    "statistic": StatisticDraws,
    "bagged": BaggedDraws,
    "gaussian": GaussianDraws,
    "marginal_gaussian": MarginalGaussianDraws,
    "variational": VariationalDraws,
    "multimodal": MultimodalDraws,
    "marginal_multimodal": MarginalMultimodalDraws,
}


def load(path: str | PathLike[str]) -> Any:
    """Read a result that `save` wrote. Nothing in the file is run, and Stan is not started.

    Parameters
    ----------
    path : str or path
        A file from ``fit.save(path)``, or from a command's ``--out fit.bbstan``.

    Returns
    -------
    Draws or Comparison
        The result, of the same class as the one that was saved.

    Examples
    --------
    >>> fit.save("fit.bbstan")
    >>> bbstan.load("fit.bbstan").summary()
    """
    return read_result(path, _build_result)


def _build_result(record: ResultRecord) -> Any:
    if record["kind"] != "comparison":
        return _DRAWS_CLASSES[record["kind"]].from_record(record)
    from bbstan.inference.comparison import Comparison  # It imports pandas, which is slow.

    return Comparison.from_record(record, {name: _build_result(fit) for name, fit in record["fits"].items()})
