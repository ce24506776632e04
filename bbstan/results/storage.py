"""The `.bbstan` file format: reading and writing a `ResultRecord`.

A file is an uncompressed zip archive. `result.json` holds the format's version and the record, and each array is a
`.npy` member named after its keys in the record, such as `model/data/y.npy`. Nothing is pickled.

A value that JSON cannot express is an object with one of these keys:

- `$array`: the name of a member;
- `$objects`: the elements of an array of Python objects, with its `shape`;
- `$table`: the (name, values) pairs of a DataFrame's columns, with those of its `index`;
- `$float`: "nan", "inf" or "-inf";
- `$tuple`: the elements of a tuple;
- `$pairs`: the items of a mapping whose keys are not all plain strings.
"""

import io
import json
import math
import zipfile
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np

from bbstan.errors import ArgumentError, StorageError
from bbstan.report import files
from bbstan.results import version_1

ResultRecord = dict[str, Any]
"""A result in the saved schema: literal keys, whose values are plain data, arrays and tables.

`kind` names the type of result. The `to_record` method of each result class defines the other keys.
"""

Result = TypeVar("Result")

FORMAT_VERSION = 2
_INDEX_MEMBER = "result.json"


class NewerFormatError(StorageError):
    """The file's format version is later than `FORMAT_VERSION`."""


class DamagedFileError(StorageError):
    """The file is corrupt, or is not a saved result."""


def is_result_file(path: object) -> bool:
    return str(path).lower().endswith(".bbstan")


def write_record(record: ResultRecord, path: str | PathLike[str]) -> Path:
    """Write `record` to `path` atomically."""
    from bbstan import __version__

    arrays: dict[str, np.ndarray] = {}
    index = {
        "format": "bbstan",
        "version": FORMAT_VERSION,
        "bbstan": __version__,
        "result": _encode_value(record, (), arrays),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # A bare ZipInfo has a fixed date, so one result always gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_INDEX_MEMBER), json.dumps(index, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    files.write_atomically(path, buffer.getvalue())
    return Path(path)


def read_result(path: str | PathLike[str], build_result: Callable[[ResultRecord], Result]) -> Result:
    """Read the record at `path`, migrate it to the current schema, and pass it to `build_result`."""
    if not isinstance(path, str | PathLike):
        raise ArgumentError(f"load takes the path of a saved result, not a {type(path).__name__}.")
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            return build_result(_read_record(archive, path))
    except NewerFormatError:
        raise
    except (
        Exception
    ) as error:  # A damaged file can make zipfile, json, numpy or `build_result` raise anything.
        raise DamagedFileError(
            f"{path} is damaged, or is not a saved bbstan result ({type(error).__name__}: {error!s:.100}). "
            "Copy it again, or run the method again with --out or save."
        ) from None


def _read_record(archive: zipfile.ZipFile, path: object) -> ResultRecord:
    # Without compression, a small file cannot expand to fill the memory.
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it is compressed")
    index = json.loads(archive.read(_INDEX_MEMBER))
    if index["format"] != "bbstan":
        raise ValueError("its format is not bbstan")
    if index["version"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} was saved by a newer bbstan ({index.get('bbstan')}), in version {index['version']} of the "
            f"format. This one reads up to version {FORMAT_VERSION}. Upgrade bbstan."
        )
    if index["version"] == 1:
        return version_1.migrate_result(_decode_value(version_1.migrate_encoding(index["result"]), archive))
    return _decode_value(index["result"], archive)


def _encode_value(value: Any, keys: tuple[object, ...], arrays: dict[str, np.ndarray]) -> Any:
    """Convert `value`, which lies under `keys` in the record, to JSON data. Its arrays are added to `arrays`."""
    import pandas as pd

    def encode_items(items: Iterable[Any], *subkeys: str) -> list[Any]:
        return [_encode_value(item, (*keys, *subkeys, index), arrays) for index, item in enumerate(items)]

    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return encode_items(value)
    if isinstance(value, tuple):
        return {"$tuple": encode_items(value)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode_value(item, (*keys, key), arrays) for key, item in value.items()}
        return {"$pairs": encode_items(map(list, value.items()))}
    if isinstance(value, pd.DataFrame):
        levels = [[name, value.index.get_level_values(level)] for level, name in enumerate(value.index.names)]
        return {"$table": encode_items(map(list, value.items())), "index": encode_items(levels, "index")}
    array = np.asarray(value)
    if array.dtype == object:
        # Tuples of data, or a user's labels. A label of any other type, such as a date, is saved as its text.
        return {"$objects": encode_items(array.ravel()), "shape": array.shape} if array.ndim else str(value)
    name = "/".join(quote(str(key), safe="") for key in keys) + ".npy"
    arrays[name] = array
    return {"$array": name}


def _decode_value(value: Any, archive: zipfile.ZipFile) -> Any:
    def decode_items(items: Iterable[Any]) -> list[Any]:
        return [_decode_value(item, archive) for item in items]

    match value:
        case list():
            return decode_items(value)
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode_items(items))
        case {"$pairs": pairs}:
            return dict(decode_items(pairs))
        case {"$array": name}:
            # Reading the member to its end verifies its checksum.
            return np.load(io.BytesIO(archive.read(name)), allow_pickle=False)
        case {"$objects": items, "shape": shape}:
            return np.fromiter(decode_items(items), dtype=object).reshape(shape)
        case {"$table": columns, "index": levels}:
            return _build_table(dict(decode_items(columns)), decode_items(levels))
        case dict():
            return dict(zip(value, decode_items(value.values()), strict=True))
    return value


def _build_table(columns: dict[str, Any], levels: list[tuple[str | None, Any]]) -> Any:
    import pandas as pd

    names, labels = zip(*levels, strict=True)
    index = pd.MultiIndex.from_arrays(labels, names=names)
    return pd.DataFrame(columns, index=index if len(levels) > 1 else index.get_level_values(0))
