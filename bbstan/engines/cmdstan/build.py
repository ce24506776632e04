"""One compile: Stan source to C++ with stanc, and C++ to a program with CmdStan's makefile."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from bbstan.engines.cmdstan.toolchain import EXE, Toolchain
from bbstan.errors import EngineError, ProgramError, StorageError
from bbstan.runtime import processes
from bbstan.runtime.locks import make_cache_error

PROGRAM = f"model{EXE}"

# CmdStan's own rules put the model's path in a make target, which cannot hold a space, a quote or a colon.
# These use its settings, but paths reach the shell as quoted variables. They also skip its dependency scan,
# and never rebuild an existing file, so the CmdStan directory may be read-only.
RULES = """\
PARTS := $(CMDSTAN_MAIN_O) $(SUNDIALS_TARGETS) $(MPI_TARGETS) $(TBB_TARGETS) $(PRECOMPILED_MODEL_HEADER)
.PHONY: bbstan-program
bbstan-program: $(filter-out $(wildcard $(PARTS)),$(PARTS))
\t@$(COMPILE.cpp) $(CXXFLAGS_PROGRAM) -w -x c++ -o "$$BBSTAN_BUILD/model.o" "$$BBSTAN_BUILD/model.hpp"
\t@$(LINK.cpp) "$$BBSTAN_BUILD/model.o" $(CMDSTAN_MAIN_O) $(LDLIBS) $(SUNDIALS_TARGETS) $(MPI_TARGETS) \\
\t\t$(TBB_TARGETS) -o "$$BBSTAN_BUILD/model$(EXE)"
"""


class ToolchainError(EngineError):
    """A compile failed, and not because of the Stan program."""


def translate_to_cpp(code: str, directory: Path, toolchain: Toolchain) -> None:
    """Write the program's C++ into `directory`."""
    (directory / "model.stan").write_bytes(code.encode(errors="replace"))
    result = _run_tool([toolchain.stanc, "--o=model.hpp", "model.stan"], cwd=directory)
    if result.returncode == 0:
        return
    if re.search(r"^(Syntax|Semantic) error", result.stdout, re.M):
        message = result.stdout.replace("in 'model.stan', ", "in ").strip()
        raise ProgramError(f"Stan cannot compile the program:\n{message}")
    raise _create_error(result, directory, toolchain)


def compile_and_link(directory: Path, toolchain: Toolchain) -> Path:
    """Compile the C++ in `directory`, and return the path of the executable."""
    rules = directory / "rules.mk"
    rules.write_bytes(RULES.encode())
    result = _run_tool(
        [toolchain.make, "-f", "makefile", "-f", rules, *_get_conda_settings(toolchain), "bbstan-program"],
        cwd=toolchain.path,
        env=_create_environment(directory, toolchain),
    )
    if result.returncode != 0 or not (directory / PROGRAM).is_file():
        raise _create_error(result, directory, toolchain)
    return directory / PROGRAM


def _run_tool(
    arguments: processes.Arguments, cwd: Path, env: dict[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return processes.run_process(arguments, cwd=cwd, env=env)
    except EngineError as error:
        raise ToolchainError(str(error)) from error


def _get_conda_settings(toolchain: Toolchain) -> list[str]:
    """Return the make variables that conda activation would set. Paths are relative to CmdStan, where make runs."""
    if toolchain.conda_root is None or toolchain.compiler is None:
        return []
    settings = [f"CXX={Path(os.path.relpath(toolchain.compiler, toolchain.path)).as_posix()}"]
    if sys.platform != "win32":  # there, conda's CmdStan bundles TBB
        settings += ["TBB_INC=../../include", "TBB_LIB=../../lib"]
        settings.append('LDFLAGS_TBB_RPATH=-Xlinker -rpath -Xlinker "$$BBSTAN_LIBRARIES"')
    if sys.platform == "linux" and "%" in str(toolchain.path):
        settings.append("LDFLAGS_FLTO=-fno-use-linker-plugin")  # gcc reads a % in its path as a directive
    return settings


def _create_environment(directory: Path, toolchain: Toolchain) -> dict[str, str]:
    environment = dict(os.environ)
    for name in ("MAKEFLAGS", "MFLAGS", "GNUMAKEFLAGS", "MAKEFILES"):
        environment.pop(name, None)
    if toolchain.conda_root is not None:
        # These are for another compiler, or contain unquoted paths.
        for name in list(environment):
            if re.fullmatch(
                r"(CXX|CPP|LD)FLAGS|LDLIBS|CPATH|CPLUS_INCLUDE_PATH|LIBRARY_PATH|O|STAN|MATH", name
            ):
                del environment[name]
        environment["BBSTAN_LIBRARIES"] = str(toolchain.conda_root / "lib")
        if sys.platform == "darwin" and "SDKROOT" not in environment:
            sdk = processes.run_process(["/usr/bin/xcrun", "--show-sdk-path"])
            if sdk.returncode != 0:
                raise EngineError("Compiling needs Apple's command line tools. Run `xcode-select --install`.")
            environment["SDKROOT"] = sdk.stdout.strip().splitlines()[-1]
    environment["PATH"] = os.pathsep.join([*map(str, toolchain.search_path), os.getenv("PATH", os.defpath)])
    environment["BBSTAN_BUILD"] = directory.as_posix()
    environment["TMPDIR"] = str(directory)  # a killed compiler leaves its temporary files behind
    environment["LC_ALL"] = "C"
    return environment


def _create_error(
    result: subprocess.CompletedProcess[str], directory: Path, toolchain: Toolchain
) -> EngineError | StorageError:
    if re.search("No space left|quota exceeded", result.stdout) or shutil.disk_usage(directory).free < 1e6:
        return make_cache_error("No space left on device")
    if re.search("Killed|out of memory|memory exhausted", result.stdout):
        return EngineError(
            "The C++ compiler was killed or ran out of memory; it needs about 2 GB. "
            "Close other programs, or use the embedded engine (--engine embedded)."
        )
    lines = result.stdout.replace(f"{directory.as_posix()}/", "").strip().splitlines()
    error_lines = [line for line in lines if "error" in line.lower()][:5] or lines[-5:]
    return ToolchainError(
        f"The CmdStan in {toolchain.path} could not compile the program (exit status {result.returncode}). "
        "Check that it builds its own example, or use the embedded engine (--engine embedded).\n"
        + "\n".join(line[:300] for line in error_lines)
    )
