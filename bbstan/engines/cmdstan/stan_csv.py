"""The CSV files that CmdStan reads and writes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bbstan.engines.protocol import Outputs
from bbstan.errors import StorageError
from bbstan.numerics.arrays import Floats


def read_table(path: Path, width: int | None = None) -> Outputs:
    """Read the first `width` columns. The table is empty if CmdStan failed before writing a row."""
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    header, *rows = [line for line in lines if line and not line.startswith("#")] or [""]
    columns = tuple(filter(None, header.split(",", width or -1)[:width]))
    if not rows:
        return Outputs(columns, np.empty((0, len(columns))))
    try:
        return Outputs(columns, np.loadtxt(rows, delimiter=",", usecols=range(len(columns)), ndmin=2))
    except ValueError:
        raise StorageError(
            "CmdStan's output is truncated. Free some space in the temporary directory, or set TMPDIR."
        ) from None


def write_table(path: Path, columns: Sequence[str], values: Floats) -> None:
    np.savetxt(path, values, fmt="%.17g", delimiter=",", header=",".join(columns), comments="")
