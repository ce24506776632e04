"""R's dump format, as `dump()` and `rstan::stan_rdump()` write it. It is parsed, and never evaluated."""

import math
import re
from typing import Any

import numpy as np

from bbstan.data.cells import MAX_CELLS
from bbstan.data.column_types import Factor
from bbstan.data.json_text import DUPLICATE_KEY
from bbstan.data.messages import quote_value
from bbstan.errors import DataError

R_DUMP_START = re.compile(r"""(?:\s|#[^\n]*\n)*+["'`]?[A-Za-z.][\w.]*["'`]? *<-""")
_TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*)*+
    (?:(?P<number>[-+]?\s*(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?[Ll]?)|[-+]\s*(?i:inf(?:inity)?|nan)\b)
      |(?P<name>[A-Za-z.][\w.]*)
      |(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`)
      |(?P<symbol><-|\S)
      |(?P<end>\Z))""",
    re.VERBOSE,
)
_ONLY_NUMBERS = re.compile(r"\(([-+\d.eEL,\s]+)\)")
_ZEROS = ("integer", "double", "numeric", "logical", "character")
_CONVERSIONS = ("as.integer", "as.double", "as.numeric", "as.vector")
_LOGICALS = {"TRUE": True, "T": True, "FALSE": False, "F": False}
_MISSING_VALUES = ("NA", "NA_integer_", "NA_real_", "NA_character_")


def parse_dump(text: str, label: str) -> dict[str, Any]:
    """Return the file's variables as arrays of numbers or labels, with NaN for NA."""
    try:
        return _Parser(text, label).parse_variables()
    except RecursionError:
        raise DataError(f"{label} is nested too deeply to be Stan data. Check the file.") from None


class _Parser:
    """Recursive descent. `kind` and `token` describe the next token, which ends at `end`."""

    def __init__(self, text: str, label: str) -> None:
        self.text, self.label = text, label
        self.kind, self.token, self.start, self.end = "", "", 0, 0
        self._advance_token()

    def parse_variables(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        while self.kind != "end":
            if self.kind not in ("name", "string"):
                raise self._make_token_error()
            name = self._advance_token().strip("\"'`")
            self._require_token("<-", "=")
            value = self._parse_value()
            values[name] = (
                DUPLICATE_KEY if name in values and not np.array_equal(values[name], value) else value
            )
            if self.token == ";":
                self._advance_token()
        return values

    def _advance_token(self) -> str:
        """Advance by one token, and return the consumed token."""
        consumed = self.token
        match = _TOKEN.match(self.text, self.end)
        assert match and match.lastgroup  # any text fits one of the alternatives
        self.kind = match.lastgroup
        self.token, self.start, self.end = match[self.kind], match.start(self.kind), match.end()
        return consumed

    def _require_token(self, *symbols: str) -> None:
        if self.token not in symbols:
            raise self._make_token_error()
        self._advance_token()

    def _make_error(self, cause: str) -> DataError:
        line = self.text.count("\n", 0, self.start) + 1
        return DataError(f"{self.label}, line {line}: {cause}")

    def _make_token_error(self) -> DataError:
        cause = (
            "the file ends too early"
            if self.kind == "end"
            else f"{quote_value(self.token)} is not allowed here"
        )
        return self._make_error(
            f"{cause}. An R dump holds numbers, c(), a:b and structure(), and bbstan runs no R code. "
            "Write the file from R with dump() or rstan::stan_rdump()."
        )

    def _parse_value(self) -> np.ndarray:
        if self.kind == "number":
            return self._parse_number_or_range()
        if self.kind == "string":
            return np.array(re.sub(r"\\(.)", r"\1", self._advance_token()[1:-1]), dtype=object)
        if self.token in _LOGICALS:  # as objects, which stay logical beside NA
            return np.array(_LOGICALS[self._advance_token()], dtype=object)
        if self.token in _MISSING_VALUES:
            self._advance_token()
            return np.array(math.nan)
        if self.token.lower() in ("inf", "infinity", "nan"):
            return np.array(float(self._advance_token()))
        if self.token == "NULL":
            self._advance_token()
            return np.zeros(0)
        if self.token in ("c", "list"):
            return self._parse_combination()
        if self.token == "structure":
            return self._parse_structure()
        if self.token not in _ZEROS + _CONVERSIONS:
            raise self._make_token_error()
        function = self._advance_token()
        self._require_token("(")
        if function in _CONVERSIONS:
            value = self._parse_value().ravel(order="F")
            value = np.trunc(value) if function == "as.integer" and value.dtype == float else value
        else:
            value = np.zeros(0 if self.token == ")" else self._validate_length(self._parse_number()))
        self._require_token(")")
        return value

    def _parse_number(self) -> float:
        if self.kind != "number":
            raise self._make_token_error()
        return float("".join(self._advance_token().split()).rstrip("Ll"))

    def _validate_length(self, length: float) -> int:
        if not 0 <= length <= MAX_CELLS:
            raise self._make_error(f"a vector must have 0 to {MAX_CELLS:,} values. Correct its length.")
        return int(length)

    def _parse_number_or_range(self) -> np.ndarray:
        first = self._parse_number()
        if self.token != ":":
            return np.array(first)
        self._advance_token()
        last = self._parse_number()
        return first + math.copysign(1, last - first) * np.arange(
            self._validate_length(abs(last - first) + 1)
        )

    def _parse_combination(self) -> np.ndarray:
        function = self._advance_token()
        if function == "c" and (match := _ONLY_NUMBERS.match(self.text, self.start)):
            try:  # fast path for a vector of plain numbers
                numbers = np.array(match[1].replace("L", "").split(","), dtype=float)
            except ValueError:
                pass  # parsing token by token locates the error
            else:
                self.end = match.end()
                self._advance_token()
                return numbers
        parts = [value for _, value in self._parse_arguments()]
        if function == "list":  # such as a matrix's dimnames; a ragged value is refused only if it is used
            return np.fromiter((part.tolist() for part in parts), dtype=object)
        return np.concatenate([part.ravel(order="F") for part in parts]) if parts else np.zeros(0)

    def _parse_arguments(self) -> list[tuple[str, np.ndarray]]:
        """Return a call's arguments, each with its name or ""."""
        self._require_token("(")
        arguments = []
        while self.token != ")":
            name = ""
            following = _TOKEN.match(self.text, self.end)
            if following and following["symbol"] == "=":
                name = self._advance_token().strip("\"'`")
                self._advance_token()
            arguments.append((name, self._parse_value()))
            if self.token != ")":
                self._require_token(",")
        self._advance_token()
        return arguments

    def _parse_structure(self) -> np.ndarray:
        """Parse `structure(...)`: an array in column-major order, a factor or a data frame."""
        self._advance_token()
        arguments = self._parse_arguments()
        attributes = {name or ".Data": value for name, value in arguments}
        if ".Data" not in attributes or len(attributes) < len(arguments):
            raise self._make_error(
                "structure() needs one set of values, and a distinct name for each attribute."
            )
        values = attributes[".Data"]
        classes = np.ravel(attributes.get("class", [])).tolist()
        levels = attributes.get(".Label", attributes.get("levels"))
        dims = attributes.get(".Dim", attributes.get("dim"))
        if "factor" in classes and levels is not None and dims is None:
            return self._make_factor(values, levels, "ordered" in classes)
        if "data.frame" in classes:
            return np.fromiter(map(list, zip(*values, strict=False)), dtype=object)
        if dims is None:
            return values
        try:
            return values.reshape([self._validate_length(size) for size in dims.ravel()], order="F")
        except (TypeError, ValueError):
            raise self._make_error(
                f"the structure that ends before this point has {values.size} values, which do not fill its "
                "dimensions. Correct .Dim."
            ) from None

    def _make_factor(self, codes: np.ndarray, levels: np.ndarray, is_ordered: bool) -> Factor:
        if codes.dtype != float or not np.isin(codes[~np.isnan(codes)], np.arange(levels.size) + 1).all():
            raise self._make_error(
                "the factor that ends before this point has a code with no level. Correct it."
            )
        factor = codes.ravel().view(Factor)
        factor.levels, factor.is_ordered = levels.ravel().tolist(), is_ordered
        return factor
