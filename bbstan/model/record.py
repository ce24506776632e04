"""A model as plain data: the part of it that a result stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bbstan.data.encoding import DataEncoding
from bbstan.numerics.arrays import Bools, Ints


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelRecord:
    """The description of a model, from which `Model.from_record` builds it again."""

    name: str
    text: str | None
    """The Stan program with its includes inlined. None for a Python function."""
    data: Mapping[str, Any]
    origins: Sequence[tuple[str, int]] = ()
    """If the program has includes: the file and line that each line of `text` came from."""
    engine: str | None = None
    """The engine that the user asked for by name, if any."""
    seed: int | None = None
    """The seed of the random numbers in transformed data, if the program draws any."""
    labels: Mapping[str, Sequence[Sequence[str] | None]] = field(default_factory=dict)
    """For a variable, the names of the positions along each of its axes, or None for an axis that has none."""
    notes: Sequence[str] = ()
    """Sentences that every summary prints about the model, such as how many rows were dropped."""
    complete_rows: Bools | None = None
    """If `drop_missing` dropped rows: for each row of the user's data, whether it was retained."""
    label_columns: Mapping[str, Ints] = field(default_factory=dict)
    """The columns outside the data block that `cluster` or `strata` named, as integer codes."""
    encoding: DataEncoding = field(default_factory=DataEncoding)

    def to_record(self) -> dict[str, Any]:
        """Convert to the saved schema."""
        return {
            "name": self.name,
            "program": self.text,
            "origins": [list(origin) for origin in self.origins],
            "data": self.data,
            "engine": self.engine,
            "seed": self.seed,
            "labels": self.labels,
            "notes": self.notes,
            "complete_rows": self.complete_rows,
            "label_columns": self.label_columns,
            "encoding": self.encoding.to_record(),
        }

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> ModelRecord:
        return ModelRecord(
            name=record["name"],
            text=record["program"],
            origins=[tuple(origin) for origin in record.get("origins", ())],
            data=record["data"],
            engine=record["engine"],
            seed=record["seed"],
            labels=record["labels"],
            notes=record["notes"],
            complete_rows=record["complete_rows"],
            label_columns=record["label_columns"],
            encoding=DataEncoding.from_record(record.get("encoding", {})),
        )
