import json
import os
import shutil
import signal
import subprocess
import sys

import fake_cmdstan as fake
import psutil
import pytest

from bbstan.engines.cmdstan import compiler
from bbstan.engines.cmdstan.toolchain import find_or_install_toolchain
from bbstan.errors import EngineError, ProgramError, StorageError
from bbstan.runtime import processes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fake tools are shell scripts")


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = fake.create_home(tmp_path, monkeypatch)
    fake.create_conda_environment(home / "cache/cmdstan-2.39")
    return home


def read_output(program):
    return processes.run_process([program]).stdout.strip()


def list_entries():
    return set(processes.get_programs_directory().iterdir())


def compile_in_another_process(code):
    script = (
        # A job that a shell runs in the background inherits an ignored SIGINT.
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from bbstan.engines.cmdstan import compiler; print(compiler.compile_executable(sys.argv[1]))"
    )
    return subprocess.Popen([sys.executable, "-c", script, code], stdout=subprocess.PIPE, text=True)


def test_each_source_is_compiled_once_and_announced_in_one_line(home, capsys):
    programs = compiler.compile_executables(["echo a", "echo b", "echo a"])
    assert [read_output(program) for program in programs] == ["a", "b", "a"]
    assert compiler.compile_executable("echo b") == programs[1]
    assert fake.count_lines(home / "builds") == 2
    assert capsys.readouterr().err.count("Compiling") == 1
    assert {path.name for entry in list_entries() for path in entry.iterdir()} == {"model", "checksum"}


def test_missing_programs_compile_in_parallel(home, monkeypatch):
    monkeypatch.setattr(compiler, "_count_parallel_compiles", lambda: 2)
    # The entries' names depend on the temporary path, so one run in 256 would give them the same lock.
    monkeypatch.setattr(compiler, "_get_lock_name", lambda entry: entry.stem)
    wait_for_other = (
        "# make: touch ~/{0}; for i in $(seq 300); do ls ~/{1} && break; sleep .1; done; ls ~/{1} || exit"
    )
    assert (
        len(
            set(
                compiler.compile_executables(
                    [wait_for_other.format("a", "b"), wait_for_other.format("b", "a")]
                )
            )
        )
        == 2
    )


def test_low_memory_limits_parallel_compiles(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=3_000_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert compiler._count_parallel_compiles() == 1


def test_cache_key_includes_version_path_and_settings(home, monkeypatch):
    programs = {compiler.compile_executable("echo a")}
    monkeypatch.setenv("CMDSTAN", str(fake.create_cmdstan(home / "mine")))
    programs.add(compiler.compile_executable("echo a"))
    fake.create_cmdstan(home / "mine", "2.40.0")
    programs.add(compiler.compile_executable("echo a"))
    fake.write_executable(home / "mine/make/local", "CXXFLAGS += -march=native")
    programs.add(compiler.compile_executable("echo a"))
    assert len(programs) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda program: program.write_bytes(program.read_bytes()[:-3]),
        lambda program: program.write_bytes(b""),
        lambda program: program.write_bytes(bytes(program.stat().st_size)),
        lambda program: program.chmod(0o644),
        lambda program: program.unlink(),
        lambda program: program.with_name("checksum").unlink(),
        lambda program: (shutil.rmtree(program.parent), program.parent.touch()),
    ],
    ids=["truncated", "emptied", "zeroed", "not executable", "deleted", "no checksum", "file for folder"],
)
def test_corrupt_entry_is_rebuilt(home, damage):
    damage(compiler.compile_executable("echo sound"))
    assert read_output(compiler.compile_executable("echo sound")) == "sound"
    assert len(list_entries()) == 1


@pytest.mark.parametrize("part", ["src/header.hpp", "bin/stanc"])
def test_failed_compile_repairs_corrupt_toolchain(home, part):
    (find_or_install_toolchain().path / part).write_bytes(b"")
    assert read_output(compiler.compile_executable("# make: [ -s src/header.hpp ] || exit 2\necho a")) == "a"
    assert fake.count_lines(home / "installs") == 1


@pytest.mark.parametrize(
    ("code", "error_type", "message"),
    [
        ("mistake", ProgramError, "Semantic error in line 1, column 0 to column 7: no such thing$"),
        (
            "# make: echo 'fatal error: No space left on device'; exit 2",
            StorageError,
            "No space left.*BBSTAN_CACHE",
        ),
        ("# make: echo 'g++: fatal error: Killed signal terminated cc1plus'; exit 2", EngineError, "memory"),
        (
            '# make: echo "$BBSTAN_BUILD/model.hpp:1: error: odd"; exit 2',
            EngineError,
            "\nmodel.hpp:1: error: odd",
        ),
    ],
)
def test_failed_compile_reports_cause_and_cleans_up(home, code, error_type, message):
    with pytest.raises(error_type, match=message) as error:
        compiler.compile_executable(code)
    assert ".build" not in str(error.value)
    assert list_entries() == set()
    assert not (home / "installs").exists()


def test_least_recently_used_programs_are_evicted(home, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHED_PROGRAMS", 2)
    a, b = compiler.compile_executables(["echo a", "echo b"])
    os.utime(a.parent, (1, 1))
    os.utime(b.parent, (2, 2))
    compiler.compile_executable("echo a")
    c = compiler.compile_executable("echo c")
    assert list_entries() == {a.parent, c.parent}


def test_concurrent_processes_compile_once(home):
    runs = [compile_in_another_process("# make: sleep 0.5\necho a") for _ in range(2)]
    assert [read_output(run.communicate()[0].strip()) for run in runs] == ["a", "a"]
    assert fake.count_lines(home / "builds") == 1


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_interrupted_compile_is_cleaned_up(home, name):
    def get_lock_name(code):
        return compiler._get_lock_name(compiler._get_entry_path(code, find_or_install_toolchain()))

    slow_code = "# make: echo $$ > ~/pid; exec sleep 100"
    # Programs share 256 locks by a hash of the temporary path, and one with the slow program's would wait for it.
    quick_code = next(
        code
        for code in (f"echo {letter}" for letter in "abcd")
        if get_lock_name(code) != get_lock_name(slow_code)
    )
    with compile_in_another_process(slow_code) as run:
        fake.wait_until(lambda: fake.count_lines(home / "pid"))
        make = psutil.Process(int((home / "pid").read_text()))
        other = compiler.compile_executable(quick_code)
        assert len(list_entries()) == 2, "a build in progress must not be removed"
        run.send_signal(signal.Signals[name])
        assert run.wait(30) == -signal.Signals[name]
    if name == "SIGKILL":
        make.kill()
        other.unlink()
        compiler.compile_executable(quick_code)
    else:
        assert not make.is_running()
    assert list_entries() == {other.parent}


@pytest.mark.cmdstan
def test_real_compile_works_with_special_characters_in_path(tmp_path, monkeypatch):
    toolchain = find_or_install_toolchain()
    monkeypatch.setenv("CMDSTAN", str(toolchain.path))
    monkeypatch.setenv("BBSTAN_CACHE", str(tmp_path / 'Zoë O\'Neil (a) [b] "c" $d, e=f #1'))

    with pytest.raises(ProgramError, match=r'(?s)error in line 1.*"nowhere" not in scope'):
        compiler.compile_executable("model { target += nowhere; }")

    program = compiler.compile_executable(
        "data { real m; } parameters { real x; } model { x ~ normal(m, 1); }"
    )
    (tmp_path / "data.json").write_text(json.dumps({"m": 3}))
    arguments = [program, "optimize", "data", "file=data.json", "output", "file=out.csv"]
    assert processes.run_process(arguments, cwd=tmp_path, env=toolchain.environment).returncode == 0
    rows = [line for line in (tmp_path / "out.csv").read_text().splitlines() if not line.startswith("#")]
    assert float(rows[1].split(",")[-1]) == pytest.approx(3, abs=1e-4)
