import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import fake_cmdstan as fake
import pytest

from bbstan.engines.cmdstan import installer
from bbstan.engines.cmdstan.toolchain import find_or_install_toolchain
from bbstan.errors import EngineError, StorageError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake tools are shell scripts")
REAL_SCRIPT = installer.SCRIPT


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return fake.create_home(tmp_path, monkeypatch)


def list_cache(home):
    return sorted(path.name for path in (home / "cache").iterdir() if path.name != "locks")


def test_cmdstan_variable_takes_precedence(home, monkeypatch):
    fake.create_cmdstan(home / ".cmdstan/cmdstan-2.39.0")
    monkeypatch.setenv("CMDSTAN", str(fake.create_cmdstan(home / "mine", "2.37.0")))
    toolchain = find_or_install_toolchain()
    assert (toolchain.path, toolchain.version, toolchain.environment) == (home / "mine", "2.37.0", None)
    assert not (home / "cache").exists()


def test_newest_built_release_in_default_directory_is_used(home):
    for version in ("2.9.0", "2.37.0", "2.100.0", "2.101.0-rc1", "2.102.0"):
        fake.create_cmdstan(home / f".cmdstan/cmdstan-{version}", version)
    (home / ".cmdstan/cmdstan-2.102.0/bin/stanc").unlink()
    assert find_or_install_toolchain().version == "2.100.0"


def test_conda_cmdstan_uses_environment_tools_without_activation(home, monkeypatch):
    monkeypatch.setenv("CMDSTAN", str(fake.create_conda_environment(home / "env")))
    toolchain = find_or_install_toolchain()
    assert toolchain.make == home / "env/bin/make"
    assert toolchain.compiler.parent == home / "env/bin"


@pytest.mark.parametrize("fault", ["older than 2.37", "no CmdStan", "not been built", "compiler on PATH"])
def test_unusable_cmdstan_is_skipped_with_one_message(home, monkeypatch, capsys, fault):
    path = fake.create_cmdstan(home / "mine", "2.36.0" if "older" in fault else "2.39.0")
    monkeypatch.setenv("CMDSTAN", str(home if "no CmdStan" in fault else path))
    if "built" in fault:
        (path / "src/cmdstan/main.o").unlink()
    if "compiler" in fault:
        monkeypatch.setenv("PATH", str(home))
    for _ in range(2):
        assert find_or_install_toolchain().path.is_relative_to(home / "cache")
    assert capsys.readouterr().err.count(fault) == 1


def test_concurrent_callers_install_once_and_remove_downloads(home, capsys):
    fake.write_executable(home / "cache/installing-killed/new/half")
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: find_or_install_toolchain(), range(3)))) == 1
    assert fake.count_lines(home / "installs") == 1
    assert list_cache(home) == ["cmdstan-2.39"]
    assert "210 MB" in capsys.readouterr().err


@pytest.mark.parametrize("part", ["lib", "bin/make", "bin/cmdstan/makefile", "bin/cmdstan/bin"])
def test_incomplete_install_is_replaced(home, part):
    toolchain = find_or_install_toolchain()
    (toolchain.conda_root / part).rename(home / "removed")
    assert find_or_install_toolchain() == toolchain
    assert (toolchain.conda_root / part).exists()
    assert list_cache(home) == ["cmdstan-2.39"]


def test_connection_failure_gives_advice(home, monkeypatch):
    monkeypatch.setattr(installer, "SCRIPT", REAL_SCRIPT)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("BBSTAN_CONDA_CHANNEL", f"http://127.0.0.1:{closed.getsockname()[1]}/channel")
        with pytest.raises(EngineError, match=r"network connection.*CMDSTAN.*--engine embedded"):
            find_or_install_toolchain()
    assert list_cache(home) == []


def test_full_disk_during_install_is_cleaned_up(home):
    with installer.SCRIPT.open("a") as script:
        script.write("print('failed No space left on device (os error 28)'); sys.exit(1)")
    with pytest.raises(EngineError, match=r"Make room.*BBSTAN_CACHE"):
        find_or_install_toolchain()
    assert list_cache(home) == []


def test_low_disk_space_raises_before_download(home, monkeypatch):
    monkeypatch.setattr(installer, "REQUIRED_BYTES", shutil.disk_usage(home).total * 2)
    with pytest.raises(StorageError, match="GB is free"):
        find_or_install_toolchain()
    assert not (home / "installs").exists()


@pytest.mark.parametrize("cache", ["make/below a file", "a:b"])
def test_unusable_cache_path_names_environment_variable(home, monkeypatch, cache):
    monkeypatch.setenv("BBSTAN_CACHE", str(home / cache))
    with pytest.raises(StorageError, match="BBSTAN_CACHE"):
        find_or_install_toolchain()


def test_finding_installed_toolchain_imports_no_heavy_modules():
    find_or_install_toolchain()
    script = "import sys, bbstan.engines.cmdstan.toolchain as t; t.find_or_install_toolchain(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rattler", "cmdstanpy", "filelock", "psutil"} & set(modules)
