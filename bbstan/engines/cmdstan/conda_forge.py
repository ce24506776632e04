"""A script that installs a conda package: `python conda_forge.py CHANNEL SPEC PREFIX DOWNLOADS`.

It runs as a separate process because rattler's threads cannot be interrupted, and its event loop cannot run
inside a notebook's. It prints the lines `total BYTES`, `done BYTES` and `failed REASON`.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler

# conda writes the prefix, unquoted, into compiler settings, where a space breaks the link. With a placeholder
# there, the directory can have any name and be moved. Each compile receives the real path.
PLACEHOLDER_PREFIX = "/nonexistent/bbstan"


def report_event(event: str, value: object) -> None:
    try:
        os.write(sys.stdout.fileno(), f"{event} {value}\n".encode(errors="replace"))
    except OSError:
        os._exit(1)  # the parent process has exited


class Reporter(rattler.InstallerReporter):
    """Reports progress in bytes: half for downloading a package, and half for linking it."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.downloaded_bytes: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        report_event("done", (progress - self.downloaded_bytes.get(download_idx, 0)) // 2)
        self.downloaded_bytes[download_idx] = progress

    def on_link_start(self, operation: int, package_name: str) -> int:
        return self.sizes.get(package_name, 0)

    def on_link_complete(self, index: int) -> None:
        report_event("done", index // 2)


async def install(channel: str, spec: str, prefix: Path, downloads: Path) -> None:
    records = await rattler.solve(
        [channel],
        [spec],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    sizes = {record.name.normalized: record.size or 0 for record in records}
    report_event("total", sum(sizes.values()))
    await rattler.install(
        records,
        prefix,
        cache_dir=downloads / "packages",
        alternative_target_prefix=PLACEHOLDER_PREFIX,
        show_progress=False,
        reporter=Reporter(sizes),  # type: ignore[abstract]
    )


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])))
    except Exception as error:
        report_event("failed", " ".join(f"{type(error).__name__}: {error}".split()))
        status = 1
    os._exit(status)  # rattler's threads may still call into an interpreter that is shutting down
