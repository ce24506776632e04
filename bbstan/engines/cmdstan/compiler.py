"""The cache of compiled Stan programs.

An entry is a directory with an executable and its checksum. It is built under a temporary name, then renamed.
"""

import hashlib
import os
import shutil
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bbstan.engines.cmdstan import build
from bbstan.engines.cmdstan.toolchain import Toolchain, find_or_install_toolchain, repair_toolchain
from bbstan.runtime import processes
from bbstan.runtime.console import log_message
from bbstan.runtime.locks import acquire_lock, make_cache_error, try_lock
from bbstan.runtime.threads import count_cores

MAX_CACHED_PROGRAMS = 200
BYTES_PER_COMPILE = 1_700_000_000


def compile_executable(code: str) -> Path:
    """Return the executable for Stan source whose includes are already inlined, compiling it if it is not cached."""
    return compile_executables([code])[0]


def compile_executables(codes: Iterable[str]) -> list[Path]:
    """Return the executable for each source. Those that are not cached are compiled in parallel."""
    codes = list(codes)
    toolchain = find_or_install_toolchain()
    entries = {code: _get_entry_path(code, toolchain) for code in codes}
    missing = {code: entry for code, entry in entries.items() if not _touch_if_valid(entry)}
    if missing:
        try:
            try:
                _compile_all(missing, toolchain)
            except build.ToolchainError:
                if not repair_toolchain(toolchain):
                    raise
                _compile_all(missing, toolchain)
            _evict_least_recently_used(required_entries=set(entries.values()))
        except OSError as error:
            raise make_cache_error(error.strerror) from error
    return [entries[code] / build.PROGRAM for code in codes]


def _get_entry_path(code: str, toolchain: Toolchain) -> Path:
    # A program finds its libraries by the toolchain's path, and make/local can change its arithmetic.
    settings = b""
    with suppress(OSError):
        settings = (toolchain.path / "make" / "local").read_bytes()
    identity = ascii((code, toolchain.version, str(toolchain.path), settings, build.RULES))
    return processes.get_programs_directory() / hashlib.sha256(identity.encode()).hexdigest()[:24]


def _get_lock_name(entry: Path) -> str:
    """Entries share 256 locks, since a lock file cannot safely be deleted."""
    return f"program-{entry.name[:2]}"


def _compute_checksum(program: Path) -> bytes:
    return b"%08x" % zlib.crc32(program.read_bytes())


def _touch_if_valid(entry: Path) -> bool:
    """Return True if the executable matches its checksum, and update the entry's time of last use."""
    program = entry / build.PROGRAM
    try:
        if not os.access(program, os.X_OK) or _compute_checksum(program) != (entry / "checksum").read_bytes():
            return False
    except OSError:
        return False
    with suppress(OSError):  # entries of a read-only cache are still usable
        os.utime(entry)
    return True


def _compile_all(missing: dict[str, Path], toolchain: Toolchain) -> None:
    processes.get_programs_directory().mkdir(parents=True, exist_ok=True)
    _remove_abandoned_builds()
    announcement_lock = threading.Lock()

    def announce_compile() -> None:
        if announcement_lock.acquire(blocking=False):
            subject = "a Stan program" if len(missing) == 1 else f"{len(missing)} Stan programs"
            log_message(
                f"Compiling {subject} with CmdStan {toolchain.version} (first use only, about 20 s each) ..."
            )

    with processes.kill_children_on_signal(), ThreadPoolExecutor(_count_parallel_compiles()) as pool:
        list(pool.map(lambda code: _compile_entry(code, missing[code], toolchain, announce_compile), missing))


def _count_parallel_compiles() -> int:
    import psutil

    memory = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # psutil does not report a container's memory limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return max(1, min(count_cores(), memory // BYTES_PER_COMPILE))


def _compile_entry(
    code: str, entry: Path, toolchain: Toolchain, announce_compile: Callable[[], None]
) -> None:
    with acquire_lock(_get_lock_name(entry), "another run to finish compiling"):
        processes.raise_if_stopping()
        if _touch_if_valid(entry):
            return
        with tempfile.TemporaryDirectory(
            prefix=f"{entry.name}.", suffix=".build", dir=entry.parent, ignore_cleanup_errors=True
        ) as name:
            directory = Path(name)
            build.translate_to_cpp(code, directory, toolchain)
            announce_compile()
            program = build.compile_and_link(directory, toolchain)
            finished = directory / "finished"
            finished.mkdir()
            (finished / "checksum").write_bytes(_compute_checksum(program))
            program.rename(finished / program.name)
            if os.path.lexists(entry):
                entry.rename(directory / "damaged")
            finished.rename(entry)


def _remove_abandoned_builds() -> None:
    for directory in processes.get_programs_directory().glob("*.build"):
        _remove_unless_locked(directory)


def _evict_least_recently_used(required_entries: set[Path]) -> None:
    last_used = {}
    for entry in processes.get_programs_directory().iterdir():
        if not entry.suffix and entry not in required_entries:
            with suppress(FileNotFoundError):
                last_used[entry] = entry.stat().st_mtime_ns
    newest_first = sorted(last_used, key=last_used.__getitem__, reverse=True)
    for entry in newest_first[max(0, MAX_CACHED_PROGRAMS - len(required_entries)) :]:
        _remove_unless_locked(entry)


def _remove_unless_locked(directory: Path) -> None:
    with try_lock(_get_lock_name(directory)) as is_locked:
        if is_locked:
            shutil.rmtree(directory, ignore_errors=True)
