"""A temporary directory in which a compiled program runs on its data."""

import errno
import os
import re
import shutil
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from bbstan.engines.cmdstan.stan_csv import read_table
from bbstan.engines.protocol import SIZE_MISMATCH_PATTERN, Outputs, SizeMismatchError
from bbstan.errors import EngineError, StorageError
from bbstan.numerics.arrays import Floats, split_into_variables
from bbstan.runtime import processes

_SIGNIFICANT_DIGITS = 17
"""Significant figures that keep every bit of a double."""
_FIRST_WINDOWS_CRASH_CODE = 0xC0000000
"""Windows reports a crash as a large positive exit code, where other systems give minus the signal's number."""


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    try:
        with TemporaryDirectory(prefix="bbstan-") as directory:
            yield Path(directory)
    except OSError as error:
        raise StorageError(
            f"CmdStan's working files could not be written: {error.strerror}. Free some space, or set TMPDIR."
        ) from None


def extract_reason(console: str) -> str:
    """Return the last exception message in CmdStan's console output, or else its last line."""
    reasons = re.findall(r"Exception: (?:Exception: )*(.*?)(?: \(in '.*)?$", console, flags=re.MULTILINE)
    return str(reasons[-1] if reasons else console.strip().rpartition("\n")[2])[:300]


def check_for_size_mismatch(console: str) -> None:
    """CmdStan treats a size mismatch as a rejected point in most methods, which would truncate the posterior."""
    for line in console.splitlines() if "Exception: " in console else ():
        if "Exception: " in line and SIZE_MISMATCH_PATTERN.search(line):
            raise SizeMismatchError(
                f"Stan met sizes that do not match: {extract_reason(line).rstrip('.')}. "
                "Correct the program or its data."
            )


class CrashError(EngineError):
    """The compiled program was terminated by SIGABRT or SIGSEGV."""


class RunResult(NamedTuple):
    table: Outputs
    failed: bool
    reason: str
    """The reason for a failure. After a successful run, the last exception that Stan caught, if any."""


@dataclass(frozen=True)
class Workspace:
    directory: Path
    executable: Path
    environment: Mapping[str, str] | None
    data_seed: int | None
    """The seed that every run must use, if the program draws random numbers in transformed data."""

    def write_data(self, document: bytes) -> None:
        (self.directory / "data.json").write_bytes(document)

    def write_values(self, name: str, columns: Sequence[str], values: Floats) -> Path:
        """Write one row of parameter values as a file of initial values."""
        import stanio

        path = self.directory / name
        path.write_text(stanio.dump_stan_json(split_into_variables(columns, values)), encoding="utf-8")
        return path

    def run_method(
        self, *method: str, seed: int = 1, width: int | None = None, output: str = ""
    ) -> RunResult:
        """Run a method. Reads only the first `width` columns of what it writes."""
        (self.directory / "out.csv").unlink(missing_ok=True)
        seed = seed if self.data_seed is None else self.data_seed
        files = f"data file=data.json output file=out.csv sig_figs={_SIGNIFICANT_DIGITS} refresh=0 {output}"
        arguments = [str(self.executable), *method, *files.split(), "random", f"seed={seed}"]
        process = processes.run_process(arguments, cwd=self.directory, env=self.environment)
        self.check_disk_space()
        if -process.returncode in (signal.SIGABRT, signal.SIGSEGV):
            raise CrashError(
                f"CmdStan crashed ({signal.Signals(-process.returncode).name}). That usually means sizes that do not "
                "match, in one of the few functions that do not check them. Check the sizes in the program."
            )
        if process.returncode < 0:
            raise EngineError(
                f"CmdStan was ended by signal {-process.returncode}, perhaps for lack of memory."
            )
        if process.returncode >= _FIRST_WINDOWS_CRASH_CODE:
            raise EngineError(
                f"CmdStan crashed with code {process.returncode:#X}, perhaps for lack of memory or of a library."
            )
        check_for_size_mismatch(process.stdout)
        failed = process.returncode != 0
        reason = extract_reason(process.stdout) if failed or "Exception: " in process.stdout else ""
        return RunResult(read_table(self.directory / "out.csv", width), failed, reason)

    def check_disk_space(self) -> None:
        """On a full disk CmdStan stops as it does at a rejected point, or writes a truncated number."""
        if shutil.disk_usage(self.directory).free < 2**16:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def get_cmdstanpy_arguments(self) -> dict[str, Any]:
        """Return the arguments that make cmdstanpy read and write in this directory."""
        return {
            "data": self.directory / "data.json",
            "output_dir": self.directory / "out",
            "sig_figs": _SIGNIFICANT_DIGITS,
        }

    @contextmanager
    def add_libraries_to_path(self) -> Iterator[None]:
        """cmdstanpy takes no environment, and on Windows a program finds `tbb.dll` through PATH alone."""
        original_path = os.environ.get("PATH", os.defpath)
        if self.environment is None:
            yield
            return
        os.environ["PATH"] = self.environment["PATH"]
        try:
            yield
        finally:
            os.environ["PATH"] = original_path
