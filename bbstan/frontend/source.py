"""A Stan program's text with its includes inlined, and where each line came from."""

import re
from dataclasses import dataclass
from os import PathLike
from os.path import isfile
from pathlib import Path

from bbstan.errors import ProgramError

MAX_CHARACTERS = 2_000_000
MAX_INCLUDES = 1_000

# Comments and strings are matched only to be skipped.
_INCLUDE = re.compile(
    r'(?://|#(?!include))[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"'
    r"""|\#include[ \t]+(?:"(?P<a>[^"\n]+)"|<(?P<b>[^>\n]+)>|'(?P<c>[^'\n]+)'|(?P<d>\S+))""",
    re.DOTALL,
)


@dataclass(frozen=True)
class Source:
    """The whole text of a program."""

    text: str
    name: str
    origins: tuple[tuple[str, int], ...]
    """The file and line that each line of `text` came from."""
    files: tuple[Path, ...] = ()
    """Every file that was read for it, resolved: the program's own, then those that it includes."""

    @staticmethod
    def from_text(text: str, name: str = "program") -> "Source":
        """Return a program that is given as text. Its includes are searched in the working directory."""
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return _Inliner(Path()).create_source(text, name, ())

    def locate_offset(self, offset: int) -> str:
        """Return the location of an offset into `text`, such as `model.stan, line 3`."""
        return self.locate_line(self.text.count("\n", 0, offset) + 1)

    def locate_line(self, line: int) -> str:
        """Return the location of a line of `text`, counted from 1."""
        name, number = self.origins[min(max(line, 1), len(self.origins)) - 1]
        return f"{name}, line {number}"

    def quote_line(self, offset: int) -> str:
        """Return the line that holds an offset, cut to 120 characters on either side."""
        start = max(self.text.rfind("\n", 0, offset) + 1, offset - 120)
        return self.text[start : offset + 120].split("\n")[0].strip()


def read_source(path: str | PathLike[str]) -> Source:
    """Read a program. Its includes are searched beside it, then beside the file that names them."""
    path = Path(path)
    return _Inliner(path.parent).create_source(_read_text(path), path.name, (path.resolve(),))


def _read_text(path: Path) -> str:
    try:
        # Outside comments Stan allows only ASCII, so a byte that is not UTF-8 loses nothing.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise ProgramError(
            f"Cannot read the Stan program {path}: {error.strerror}. Check the path."
        ) from None


class _Inliner:
    """Replaces each `#include` by the file's text, and records where every line came from."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.lines: list[str] = []
        self.origins: list[tuple[str, int]] = []
        self.characters = 0
        self.included: list[Path] = []

    def create_source(self, text: str, name: str, chain: tuple[Path, ...]) -> Source:
        self._add_file(text, name, chain)
        return Source("\n".join(self.lines), name, tuple(self.origins), (*chain, *self.included))

    def _add_file(self, text: str, name: str, chain: tuple[Path, ...]) -> None:
        """Append one file's text. `chain` holds the files that are being included, outermost first."""
        self.characters += len(text)
        if self.characters > MAX_CHARACTERS or len(self.included) > MAX_INCLUDES or len(chain) > 50:
            raise ProgramError(
                f"{name} takes the program past {MAX_CHARACTERS:,} characters, {MAX_INCLUDES:,} includes "
                "or 50 levels of includes. Check that it is a Stan program, and keep data in a data file."
            )
        offset, line = 0, 1
        for match in _INCLUDE.finditer(text) if "#include" in text else ():
            if match.lastgroup:
                line = self._append_text(text[offset : match.start()], name, line)
                included_name = match[match.lastgroup]
                path = self._find_include(included_name, f"{name}, line {line}", chain)
                self.included.append(path)
                self._add_file(_read_text(path), included_name, (*chain, path))
                offset = match.end()
        self._append_text(text[offset:], name, line)

    def _append_text(self, text: str, name: str, line: int) -> int:
        """Append text that starts on `line` of the file `name`, and return the line on which it ends."""
        lines = text.split("\n")
        self.lines += lines
        self.origins += [(name, line + step) for step in range(len(lines))]
        return line + len(lines) - 1

    def _find_include(self, included_name: str, location: str, chain: tuple[Path, ...]) -> Path:
        for directory in [self.directory, *(path.parent for path in chain[-1:])]:
            if isfile(directory / included_name):  # noqa: PTH113 (Path.is_file raises on an overlong name)
                path = (directory / included_name).resolve()
                if path in chain:
                    raise ProgramError(
                        f"{location}: {included_name} is including itself, directly or indirectly. Remove one #include."
                    )
                return path
        raise ProgramError(
            f"{location}: cannot find the included file {included_name} in {self.directory.absolute()}. "
            "Put it there, or correct the #include."
        )
