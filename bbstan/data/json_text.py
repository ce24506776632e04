"""Parsing and serialisation of Stan's JSON data format."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson

from bbstan.data.cells import parse_cell
from bbstan.data.json_arrays import parse_object
from bbstan.data.messages import quote_value
from bbstan.errors import ArgumentError, DataError

DUPLICATE_KEY = object()
"""The sentinel value of a key with two different values, which is an error only if the key is used."""
_BARE_INFINITY = re.compile(r'(?P<string>"(?:[^"\\]|\\.)*+")|\+?\b[Ii]nf(?:inity)?\b')


def parse_json(text: str, label: str) -> Any:
    """Parse a JSON document, allowing Stan's bare `NaN`, `Inf` and `Infinity`."""
    if (values := parse_object(text)) is not None:
        return values
    # Python's parser is slower, but it reports duplicate keys and error positions, and accepts `Infinity`.
    if "Inf" in text or "inf" in text:
        text = _BARE_INFINITY.sub(lambda match: match["string"] or "Infinity", text)
    try:
        return json.loads(text, object_pairs_hook=_mark_duplicate_keys)
    except json.JSONDecodeError as error:
        context = text[max(error.pos - 15, 0) : error.pos + 15].strip()
        raise DataError(
            f"{label}, line {error.lineno}, character {error.colno}: not valid JSON near {quote_value(context)} "
            f"({error.msg}). Correct it there: JSON has double quotes, no comments and no trailing commas."
        ) from None
    except RecursionError:
        raise DataError(f"{label} is nested too deeply to be Stan data. Check the file.") from None
    except ValueError:
        raise DataError(f"{label} has a number with thousands of digits. Correct it.") from None


def _mark_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        values[key] = DUPLICATE_KEY if key in values and values[key] != value else value
    return values


def parse_settings(settings: Iterable[str] | None) -> dict[str, Any]:
    """Parse `--set name=value` options. A value is a number, TRUE, FALSE or JSON."""
    values: dict[str, Any] = {}
    for setting in settings or ():
        name, _, text = (part.strip() for part in setting.partition("="))
        label = f"--set {quote_value(setting)}"
        if name in values:
            raise ArgumentError(f"{label}: {name} is set twice. Keep one.")
        number = None if "," in text or not text else parse_cell(text).get(".")
        if not name.isidentifier() or (number is None and not text.startswith(("[", "{"))):
            raise ArgumentError(
                f"{label} is not name=number or name=[list]. Write it as in s=2.5 or a=[1,2]."
            )
        if number is None:
            values[name] = parse_json(text, f"--set {name}")
        else:
            values[name] = int(number) if text.lstrip("+-").isdigit() and number.is_integer() else number
    return values


def serialize_stan_json(values: Mapping[str, Any]) -> bytes:
    """Serialise validated values as Stan's JSON, with the shortest digits that round-trip each real."""
    return orjson.dumps(_to_serializable(values), option=orjson.OPT_SERIALIZE_NUMPY)


def _to_serializable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _to_serializable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_serializable(item) for item in value]
    array = np.asarray(value)
    array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64, order="C", copy=False)
    if not np.isfinite(array).all():  # orjson would write null
        spelled = array.astype(object)
        spelled[np.isnan(array)] = "NaN"
        spelled[array == np.inf] = "Inf"
        spelled[array == -np.inf] = "-Inf"
        return spelled.tolist()
    return array if array.ndim and array.size else array.tolist()
