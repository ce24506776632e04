"""Finding a CmdStan that can compile: the user's if it is usable, or else the one that bbstan manages."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bbstan.engines.cmdstan import installer
from bbstan.errors import EngineError
from bbstan.runtime.cache import get_cache_directory
from bbstan.runtime.console import log_message
from bbstan.runtime.locks import acquire_lock, make_cache_error

MIN_VERSION = (2, 37)
WINDOWS = sys.platform == "win32"
EXE = ".exe" if WINDOWS else ""


@dataclass(frozen=True)
class Toolchain:
    """A built CmdStan, and the tools that compile with it."""

    path: Path
    version: str
    make: Path
    compiler: Path | None = None
    """None leaves the choice to CmdStan's makefile."""
    conda_root: Path | None = None
    """For a conda CmdStan, the directory that contains bin, include and lib."""

    @property
    def stanc(self) -> Path:
        return self.path / "bin" / f"stanc{EXE}"

    @property
    def search_path(self) -> list[Path]:
        """The directories with the tools, and on Windows the DLLs, that activating conda would put on PATH."""
        if self.conda_root is None:
            return [self.path / "stan/lib/stan_math/lib/tbb", self.make.parent] if WINDOWS else []
        return _list_conda_directories(self.conda_root)

    @property
    def environment(self) -> dict[str, str] | None:
        """The complete environment for running a compiled program, or None to inherit Python's."""
        if not WINDOWS:
            return None
        return {**os.environ, "PATH": os.pathsep.join([*map(str, self.search_path), os.getenv("PATH", "")])}


class _UnusableToolchainError(Exception):
    """The directory has no usable CmdStan. The message is a clause that gives the reason."""


def find_or_install_toolchain() -> Toolchain:
    """Return the CmdStan to use. The first call on a machine that has none downloads one."""
    if configured_path := os.environ.get("CMDSTAN"):
        try:
            return _load_toolchain(Path(configured_path).expanduser())
        except _UnusableToolchainError as reason:
            _log_once(f"Not using CMDSTAN={configured_path}: {reason}.")
    for path in _list_default_paths():
        if toolchain := _load_if_usable(path):
            return toolchain
    return _load_if_usable(_get_managed_path()) or _install_unless_intact()


def repair_toolchain(toolchain: Toolchain) -> bool:
    """Reinstall the managed CmdStan if any of its files is corrupt. Return True if it was reinstalled."""
    if toolchain.path != _get_managed_path().resolve() or installer.is_intact(_get_managed_prefix()):
        return False
    _install_unless_intact()
    return True


def _install_unless_intact() -> Toolchain:
    prefix = _get_managed_prefix()
    try:
        with acquire_lock("install", "another run to finish installing CmdStan"):
            if not (_load_if_usable(_get_managed_path()) and installer.is_intact(prefix)):
                if prefix.exists():
                    log_message(f"The CmdStan in {prefix} is damaged, so it will be installed again.")
                installer.install_cmdstan(prefix)
        return _load_toolchain(_get_managed_path())
    except OSError as error:
        raise make_cache_error(error.strerror) from error
    except _UnusableToolchainError as reason:
        raise EngineError(
            f"The CmdStan just installed in {prefix} does not work: {reason}. "
            "Set CMDSTAN to a CmdStan of your own, or use the embedded engine (--engine embedded)."
        ) from None


def _get_managed_prefix() -> Path:
    return get_cache_directory() / f"cmdstan-{installer.VERSION}"


def _get_managed_path() -> Path:
    return _get_cmdstan_path(_get_managed_prefix())


def _get_cmdstan_path(prefix: Path) -> Path:
    return prefix / ("Library/bin/cmdstan" if WINDOWS else "bin/cmdstan")


def _list_default_paths() -> Iterator[Path]:
    """Yield the path in Python's conda environment, then cmdstanpy's and cmdstanr's installations, newest first."""
    yield _get_cmdstan_path(Path(sys.prefix))
    installed = Path(os.path.expanduser("~/.cmdstan")).glob("cmdstan-*")  # noqa: PTH111 (there may be no home)
    yield from sorted(
        installed, key=lambda path: ("rc" not in path.name, _parse_version(path.name)), reverse=True
    )


def _parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _load_if_usable(path: Path) -> Toolchain | None:
    try:
        return _load_toolchain(path)
    except _UnusableToolchainError:
        return None


def _load_toolchain(path: Path) -> Toolchain:
    try:
        path = path.resolve()
        match = re.search(rb"^CMDSTAN_VERSION\s*:?=\s*([\w.-]+)", (path / "makefile").read_bytes(), re.M)
    except OSError:
        match = None
    if match is None:
        raise _UnusableToolchainError("there is no CmdStan in that directory")
    version = match[1].decode()
    if _parse_version(version) < MIN_VERSION:
        raise _UnusableToolchainError(f"version {version} is older than {'.'.join(map(str, MIN_VERSION))}")
    if not os.access(path / "bin" / f"stanc{EXE}", os.X_OK) or not any(path.glob("src/cmdstan/main*.o")):
        raise _UnusableToolchainError("it has not been built (run `make build` there)")

    root = path.parent.parent
    if path.parent.name == "bin" and ((root.parent if WINDOWS else root) / "conda-meta").is_dir():
        return _load_conda_toolchain(path, version, root)
    make = _find_executable(os.environ.get("MAKE"), "mingw32-make" if WINDOWS else None, "make")
    if make is None or _find_executable(os.environ.get("CXX"), "g++", "clang++") is None:
        raise _UnusableToolchainError("it needs make and a C++ compiler on PATH")
    return Toolchain(path, version, make)


def _load_conda_toolchain(path: Path, version: str, root: Path) -> Toolchain:
    # CmdStan's makefile detects the compiler from its name, so the -c++ alias is not usable.
    compiler = _find_conda_executable(
        root, f"*-clang++{EXE}" if sys.platform == "darwin" else f"*-g++{EXE}", f"g++{EXE}"
    )
    make = _find_conda_executable(root, f"make{EXE}", f"mingw32-make{EXE}")
    if compiler is None or make is None:
        raise _UnusableToolchainError("its conda environment lacks make or a C++ compiler")
    # Cached executables load these at run time, so they are checked on every use and not only after a failed compile.
    libraries = {"linux": ["lib/libtbb.so", "lib/libstdc++.so.6", "lib/libgcc_s.so.1"]}
    libraries["darwin"] = ["lib/libtbb.dylib"]
    libraries["win32"] = ["bin/tbb.dll"]
    for library in libraries.get(sys.platform, []):
        if not (root / library).exists() or (root / library).stat().st_size == 0:
            raise _UnusableToolchainError(f"its conda environment lacks {library}")
    return Toolchain(path, version, make, compiler, root)


def _list_conda_directories(root: Path) -> list[Path]:
    return [root / name for name in (("bin", "mingw-w64/bin", "usr/bin", "../bin") if WINDOWS else ("bin",))]


def _find_conda_executable(root: Path, *patterns: str) -> Path | None:
    candidates = (
        path
        for name in patterns
        for directory in _list_conda_directories(root)
        for path in sorted(directory.glob(name))
    )
    return next((path for path in candidates if os.access(path, os.X_OK)), None)


def _find_executable(*names: str | None) -> Path | None:
    return next((Path(candidates) for name in names if name and (candidates := shutil.which(name))), None)


@cache
def _log_once(message: str) -> None:
    log_message(message)
