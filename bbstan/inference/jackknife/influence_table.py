"""The observations' influences on one estimate, with a plot of the largest."""

from typing import Any

import numpy as np
import pandas as pd

from bbstan.inference.calibration.deletions import Deletions
from bbstan.inference.jackknife.factors import MultiwayDesign
from bbstan.inference.jackknife.levels import LevelDeleter
from bbstan.inference.nuts import NutsDraws
from bbstan.model.weighted.outputs import create_weighted_outputs
from bbstan.numerics.arrays import Floats
from bbstan.report.figures import escape_plot_label
from bbstan.runtime.validation import validate_integer


class Influence(pd.Series):
    """A Series whose `plot` shows its largest values. Anything derived from it is a plain Series."""

    @property
    def _constructor(self) -> Any:
        return pd.Series

    def plot(self, count: int = 15) -> Any:  # type: ignore[override]
        """Plot bars for the `count` observations with the most influence, as a plotnine object."""
        import plotnine as p9

        count = validate_integer("count", count, 1, 200)
        order = np.argsort(-np.abs(self.to_numpy()), kind="stable")[:count][::-1]
        labels = self.index[order]
        names = [" ".join(map(str, label)) if labels.nlevels > 1 else str(label) for label in labels]
        frame = pd.DataFrame({"unit": pd.Categorical(names, names), "influence": self.to_numpy()[order]})
        return (
            p9.ggplot(frame, p9.aes("unit", "influence"))
            + p9.geom_col(fill="#0072B2")
            + p9.geom_hline(yintercept=0)
            + p9.coord_flip()
            + p9.labs(
                x=str(self.index.names[-1]), y=f"influence on the mean of {escape_plot_label(self.name)}"
            )
            + p9.theme(figure_size=(6, 1.2 + 0.2 * len(frame)))
        )


@np.errstate(all="ignore")
def compute_level_influences(
    run: NutsDraws, design: MultiwayDesign, seed: int, column: int
) -> tuple[Floats, pd.Index]:
    """Return each level's influence on one column, and the levels' labels."""
    deleter = LevelDeleter.from_run(run, design, create_weighted_outputs(design.weighted), seed)
    influences, keys = [], []
    for factor in design.factors:
        deletions = Deletions.from_design(factor.design, max_count=len(factor.design.counts))
        influences.append(-deleter.compute_changes(deletions)[0][np.argsort(deletions.units), column])
        labels = np.asarray(design.weighted.units.expand_to_weights(np.asarray(factor.labels)))
        first_weights = np.unique(np.asarray(factor.design.clusters), return_index=True)[1]
        keys += [(factor.name, label) for label in labels[first_weights].tolist()]
    index = pd.MultiIndex.from_tuples(keys, names=["factor", "level"])
    return np.concatenate(influences), index if len(influences) > 1 else index.droplevel().rename("cluster")
