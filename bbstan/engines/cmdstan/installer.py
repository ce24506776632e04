"""Installing conda-forge's CmdStan, with its own compiler and make, into the cache."""

import json
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bbstan.errors import EngineError, StorageError
from bbstan.runtime import processes
from bbstan.runtime.console import log_message, show_progress

VERSION = "2.39"
REQUIRED_BYTES = 1_300_000_000
SCRIPT = Path(__file__).with_name("conda_forge.py")


def install_cmdstan(prefix: Path) -> None:
    """Install CmdStan at `prefix`, atomically replacing any existing directory. The caller holds the lock."""
    if os.pathsep in str(prefix):
        raise StorageError(
            f"A compiler cannot work from {prefix}, because of the {os.pathsep!r} in that path. "
            "Set BBSTAN_CACHE to a directory without one."
        )
    for stale_directory in prefix.parent.glob("installing-*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    free_bytes = shutil.disk_usage(prefix.parent).free
    if free_bytes < REQUIRED_BYTES:
        raise StorageError(
            f"Installing CmdStan needs {REQUIRED_BYTES / 1e9:.1f} GB in {prefix.parent}, where "
            f"{free_bytes / 1e9:.1f} GB is free. Make room there, or set BBSTAN_CACHE to a directory on another disk."
        )
    with (
        processes.kill_children_on_signal(),
        tempfile.TemporaryDirectory(
            prefix="installing-", dir=prefix.parent, ignore_cleanup_errors=True
        ) as name,
    ):
        staging_directory = Path(name)
        _download_packages(staging_directory, prefix)
        if os.path.lexists(prefix):
            prefix.rename(staging_directory / "damaged")
        (staging_directory / "new").rename(prefix)


def is_intact(prefix: Path) -> bool:
    """Return True if every installed file exists with its recorded size. This takes about a second."""
    try:
        return all(
            (prefix / entry["_path"]).stat().st_size == entry["size_in_bytes"]
            for record in (prefix / "conda-meta").glob("*.json")
            for entry in json.loads(record.read_bytes())["paths_data"]["paths"]
            if entry.get("path_type") == "hardlink" and "size_in_bytes" in entry
        ) and any((prefix / "conda-meta").glob("cmdstan-*.json"))
    except (OSError, ValueError, KeyError):
        return False


def _download_packages(staging_directory: Path, prefix: Path) -> None:
    channel = os.environ.get("BBSTAN_CONDA_CHANNEL") or "conda-forge"
    directories = [str(staging_directory / "new"), str(staging_directory / "downloads")]
    command = [sys.executable, "-P", str(SCRIPT), channel, f"cmdstan={VERSION}", *directories]
    log_message(f"Looking up CmdStan {VERSION} on conda-forge ...")
    reason = "the installer was stopped"
    with ExitStack() as stack:
        child = stack.enter_context(processes.start_process(command))
        for line in child.stdout or ():
            event, _, value = line.strip().partition(" ")
            if event == "total":
                log_message(
                    f"Installing CmdStan and a C++ compiler into {prefix}, once: "
                    f"{int(value) / 1e6:.0f} MB to download, about 1 GB on disk."
                )
                advance = stack.enter_context(show_progress("Installing CmdStan", int(value)))
            elif event == "done":
                advance(int(value))
            elif event:
                reason = value if event == "failed" else line.strip()
    if child.returncode != 0:
        raise _create_error(reason, prefix)


def _create_error(reason: str, prefix: Path) -> EngineError:
    if any(pattern in reason.lower() for pattern in ("no space left", "not enough space", "quota")):
        advice = f"Make room in {prefix.parent}, or set BBSTAN_CACHE to a directory on another disk"
    elif reason.startswith("SolverError") and "candidates" in reason:
        advice = "It seems to have no build for this kind of computer"
    else:
        advice = "Check the network connection (behind a proxy, set HTTPS_PROXY) and run this again"
    return EngineError(
        f"Could not install CmdStan from conda-forge. {advice}. You can also set CMDSTAN to a CmdStan of your "
        f"own, or use the embedded engine (--engine embedded), which needs no download. The cause: {reason}"
    )
