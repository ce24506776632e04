"""Atomic replacement of a report in a directory that may also hold the user's files.

A hidden manifest lists the files that bbstan wrote, with their checksums. Only those are ever deleted.
"""

import hashlib
import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bbstan.errors import StorageError
from bbstan.runtime.console import log_message

MANIFEST = ".bbstan-files.json"
STAGING = ".bbstan-writing"


def replace_report(directory: Path, contents: Mapping[str, bytes]) -> None:
    """Write `contents` to a staging directory, then rename them into place, rolling back on failure."""
    for name in contents:
        if name.startswith(".") or Path(name).name != name or not name:
            raise StorageError(f"A report cannot hold a file named {name!r}. Give it a plain file name.")
    checksums = {name: _compute_checksum(content) for name, content in sorted(contents.items())}
    manifest = (json.dumps(checksums, indent=2) + "\n").encode()
    staging = directory / STAGING
    with _lock_directory(directory):
        previous_checksums = _read_manifest(directory)
        current_checksums = {
            name: _compute_file_checksum(directory / name)
            for name in _filter_existing(directory, previous_checksums | checksums)
        }
        unmodified = [
            name
            for name, checksum in current_checksums.items()
            if checksum and checksum in (previous_checksums.get(name), checksums.get(name))
        ]
        edited = {
            name: _choose_backup_path(directory / name)
            for name in contents
            if name in current_checksums and name not in unmodified
        }
        _reject_overwrite(directory, [name for name in edited if name not in previous_checksums])

        shutil.rmtree(staging, ignore_errors=True)  # left by a killed run
        try:
            (staging / "old").mkdir(parents=True)
            (staging / "new").mkdir()
            for name, content in {**contents, MANIFEST: manifest}.items():
                write_new_file(staging / "new" / name, content, permissions_from=directory / name)
            # In this order the manifest matches the directory at every step, even if the process is killed.
            outgoing = [*unmodified, MANIFEST] if os.path.lexists(directory / MANIFEST) else unmodified
            _rename_all(
                [(directory / name, backup_path) for name, backup_path in edited.items()]
                + [(directory / name, staging / "old" / name) for name in outgoing]
                + [(staging / "new" / name, directory / name) for name in (MANIFEST, *contents)]
            )
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    for name, backup_path in edited.items():
        log_message(f"{directory / name} had been edited, so that version is kept as {backup_path.name}.")


def check_name_conflicts(directory: Path, names: Iterable[str]) -> None:
    """Raise StorageError if a file that bbstan did not write has one of `names`."""
    with _lock_directory(directory):
        previous_checksums = _read_manifest(directory)
        _reject_overwrite(
            directory, [name for name in _filter_existing(directory, names) if name not in previous_checksums]
        )


def write_new_file(path: Path, content: bytes, permissions_from: Path) -> None:
    """Create a file and fsync it, since some file systems report a full disk only then."""
    with path.open("xb") as file:
        if permissions_from.is_file():
            with suppress(OSError):  # not every file system has permissions
                shutil.copymode(permissions_from, path)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _filter_existing(directory: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if os.path.lexists(directory / name)]


def _reject_overwrite(directory: Path, names: list[str]) -> None:
    if names:
        raise StorageError(
            f"The report would overwrite {', '.join(names)} in {directory.absolute()}, which bbstan did not "
            f"write. Choose another directory, such as {directory / 'report'}."
        )


def _rename_all(moves: list[tuple[Path, Path]]) -> None:
    attempted = []
    try:
        for source, destination in moves:
            attempted.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(attempted):
            if not os.path.lexists(source):
                with suppress(OSError):
                    destination.rename(source)
        raise


def _read_manifest(directory: Path) -> dict[str, str]:
    try:
        manifest_entries = dict(json.loads((directory / MANIFEST).read_bytes()))
        return {name: checksum for name, checksum in manifest_entries.items() if Path(name).name == name}
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _compute_checksum(content: bytes) -> str:
    # git may change line ends on checkout, which is not an edit.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _compute_file_checksum(path: Path) -> str | None:
    return _compute_checksum(path.read_bytes()) if path.is_file() else None


def _choose_backup_path(path: Path) -> Path:
    candidates = (path.with_stem(f"{path.stem}.edited-{count}") for count in itertools.count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, leaving no lock file in it."""
    if sys.platform == "win32":
        from filelock import FileLock

        with FileLock(directory / ".bbstan.lock"):  # deleted on release, on Windows only
            yield
    else:
        import fcntl

        descriptor = os.open(directory, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
