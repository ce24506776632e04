"""From a model to the record that a result stores, and back, with what the run needs from outside the data block."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bbstan.data import read_column
from bbstan.data.sources import FilteredData
from bbstan.model.base import BaseModel
from bbstan.model.record import ModelRecord
from bbstan.model.stan import Model
from bbstan.model.weighted.design import split_cluster_factors


def record_model(model: BaseModel, settings: Mapping[str, Any]) -> ModelRecord:
    """Return the model's record, with the mask of dropped rows and the label columns that `settings` names."""
    if not isinstance(model, Model):
        return model.to_record()
    source = model.original_data
    label_columns = {
        name: np.unique(np.asarray(read_column(source, name)), return_inverse=True)[1]
        for name in (*split_cluster_factors(settings.get("cluster")), settings.get("strata"))
        if isinstance(name, str) and name not in model.data
    }
    complete_rows = source.row_mask if isinstance(source, FilteredData) else None
    return replace(model.to_record(), label_columns=label_columns, complete_rows=complete_rows)


def restore_model(record: ModelRecord) -> Model:
    """Invert `record_model`."""
    model = Model.from_record(record)
    columns = dict(record.label_columns)
    model.original_data = (
        columns if record.complete_rows is None else FilteredData(columns, record.complete_rows)
    )
    return model
