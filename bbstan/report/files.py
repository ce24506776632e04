"""Atomic writing of output files and report directories."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from bbstan.errors import StorageError
from bbstan.report import directories
from bbstan.report.csv_text import format_table_csv

__all__ = [
    "check_report_directory",
    "check_writable",
    "format_table_csv",
    "write_atomically",
    "write_directory",
]

PAGES = ("README.md", "report.html", "results.json")


def write_atomically(path: str | PathLike[str], content: str | bytes) -> None:
    """Write a file atomically, creating its directories. Follow a symlink, and keep existing permissions."""
    with _translate_os_errors(path):
        path = _to_file_path(path)
        if _is_stream(path):
            with _open_stream(path) as stream:
                stream.write(_encode_content(content))
            return
        target = _resolve_writable_target(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_name(f".bbstan-{secrets.token_hex(6)}.partial")
        try:
            directories.write_new_file(temporary_path, _encode_content(content), permissions_from=target)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_directory(directory: str | Path, contents: Mapping[str, str | bytes]) -> Path:
    """Atomically replace the report in `directory` with `contents`. Other files there are preserved."""
    with _translate_os_errors(directory):
        path = Path(directory).expanduser()
        _probe_directory(path)
        Path(os.path.realpath(path)).mkdir(parents=True, exist_ok=True)
        directories.replace_report(
            path, {name: _encode_content(content) for name, content in contents.items()}
        )
    return path


def check_writable(path: str | PathLike[str]) -> None:
    """Raise StorageError if `path` cannot be written. Call it before a long run; it creates nothing."""
    with _translate_os_errors(path):
        path = _to_file_path(path)
        if not _is_stream(path):
            _probe_directory(_resolve_writable_target(path).parent)


def check_report_directory(directory: str | Path, names: Iterable[str] = ()) -> None:
    """Raise StorageError if a report with the files `names` cannot be saved here. It creates nothing."""
    with _translate_os_errors(directory):
        path = Path(directory).expanduser()
        _probe_directory(path)
        if path.is_dir():
            directories.check_name_conflicts(path, [*PAGES, *names])


@contextmanager
def _translate_os_errors(path: str | PathLike[str]) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader closed the pipe, as with `| head`
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "Make room on that disk, or choose another path."
        elif error.errno == errno.EISDIR:
            advice = "Give the name of a file."
        elif sys.platform == "win32" and error.errno == errno.EACCES:
            advice = "Close any program that has it open, or choose another path."
        else:
            advice = "Choose a writable path."
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. {advice}") from error


def _to_file_path(path: str | PathLike[str]) -> Path:
    if not os.path.basename(path):  # noqa: PTH119 (a Path drops the final slash)
        raise OSError(errno.EISDIR, "it names a folder")
    return Path(path).expanduser()


def _encode_content(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content


def _is_stream(path: Path) -> bool:
    """Return True for a device, a pipe or an open descriptor, none of which may be replaced."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return False
    if stat.S_ISREG(status.st_mode):
        return path.parent == Path("/dev/fd") or _find_standard_descriptor(path) is not None
    return not stat.S_ISDIR(status.st_mode)


def _find_standard_descriptor(path: Path) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            status = path.stat()
            if status.st_ino and os.path.samestat(status, os.fstat(descriptor)):
                return descriptor
    return None


def _open_stream(path: Path) -> BinaryIO:
    descriptor = _find_standard_descriptor(path)
    if descriptor is None:
        return path.open("ab")
    # Reopening a redirected stream would give it a separate file offset, and overwrite printed output.
    sys.stdout.flush()
    return open(descriptor, "wb", closefd=False)


def _resolve_writable_target(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise OSError(errno.EISDIR, "it is a directory")
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "it is read-only")
    return target


def _probe_directory(directory: Path) -> None:
    """Write and delete a file, since permission bits do not show read-only mounts, quotas or ACLs."""
    directory = Path(os.path.realpath(directory))
    existing = next((path for path in (directory, *directory.parents) if path.exists()), directory)
    if not existing.is_dir():
        raise OSError(errno.ENOTDIR, f"{existing} is not a directory")
    probe = existing / f".bbstan-{secrets.token_hex(6)}.partial"
    try:
        probe.write_bytes(b"\n")
    finally:
        with suppress(OSError):
            probe.unlink()
