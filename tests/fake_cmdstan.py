"""A CmdStan made of shell scripts, for testing the toolchain and the cache without compiling."""

import json
import time
from pathlib import Path

STANC = """#!/bin/sh
if grep -q mistake model.stan; then
    echo "Semantic error in 'model.stan', line 1, column 0 to column 7: no such thing"; exit 1
fi
cp model.stan model.hpp
"""

# The Stan "source" is a shell script, which becomes the program. Its line `# make: ...` runs while it builds.
MAKE = """#!/bin/sh
echo built >> "$HOME/builds"
eval "$(sed -n 's/^# make: //p' "$BBSTAN_BUILD/model.hpp")"
{ echo '#!/bin/sh'; cat "$BBSTAN_BUILD/model.hpp"; } > "$BBSTAN_BUILD/model"
chmod +x "$BBSTAN_BUILD/model"
"""


def write_executable(path, text="placeholder"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def create_cmdstan(path, version="2.39.0"):
    write_executable(path / "makefile", f"help:\n\nCMDSTAN_VERSION := {version}\n")
    write_executable(path / "bin/stanc", STANC)
    write_executable(path / "src/cmdstan/main.o")
    return path


def create_conda_environment(prefix):
    """Create an environment with CmdStan, and conda's record of its files."""
    path = create_cmdstan(prefix / "bin/cmdstan")
    write_executable(path / "src/header.hpp")
    write_executable(prefix / "bin/make", MAKE)
    for name in ("any-conda-g++", "any-conda-clang++"):
        write_executable(prefix / "bin" / name)
    for name in ("libtbb.so", "libtbb.dylib", "libstdc++.so.6", "libgcc_s.so.1"):
        write_executable(prefix / "lib" / name)
    paths = [
        {
            "_path": str(file.relative_to(prefix)),
            "path_type": "hardlink",
            "size_in_bytes": file.stat().st_size,
        }
        for file in prefix.rglob("*")
        if file.is_file()
    ]
    write_executable(
        prefix / "conda-meta/cmdstan-2.39.0-0.json", json.dumps({"paths_data": {"paths": paths}})
    )
    return path


def create_home(tmp_path, monkeypatch):
    """Create a home directory with special characters and no CmdStan. The installer there writes a fake CmdStan."""
    from bbstan.engines.cmdstan import installer

    home = tmp_path / "Zoë O'Neil (a) [b]"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("BBSTAN_CACHE", str(home / "cache"))
    monkeypatch.setenv("MAKE", str(write_executable(home / "make", MAKE)))
    monkeypatch.setenv("CXX", "sh")
    monkeypatch.delenv("CMDSTAN", raising=False)
    monkeypatch.setattr("sys.prefix", str(home / "python"))
    script = f"""
import pathlib, sys
sys.path.append({str(Path(__file__).parent)!r})
import fake_cmdstan
print("total 210000000", "done 1", sep="\\n")
fake_cmdstan.write_executable(pathlib.Path(sys.argv[4], "package.conda"))
fake_cmdstan.create_conda_environment(pathlib.Path(sys.argv[3]))
with pathlib.Path.home().joinpath("installs").open("a") as log:
    print("installed", file=log)
"""
    monkeypatch.setattr(installer, "SCRIPT", write_executable(home / "install.py", script))
    monkeypatch.setattr(installer, "REQUIRED_BYTES", 1)
    return home


def count_lines(path):
    return len(path.read_text().splitlines()) if path.exists() else 0


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
