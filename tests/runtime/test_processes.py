import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from fake_cmdstan import count_lines, wait_until

from bbstan.errors import EngineError
from bbstan.runtime import processes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses sh and POSIX signals")

PRELUDE = """
import signal, subprocess, time
from concurrent.futures import ThreadPoolExecutor
from bbstan.runtime import processes

signal.signal(signal.SIGINT, signal.default_int_handler)
print(subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL).pid, flush=True)

def family(_=None):
    processes.run_process(["sh", "-c", "sh -c 'sleep 100 & echo $! >> pids; wait' & wait"])

def like_cmdstanpy(_):
    subprocess.run([processes.get_programs_directory() / "sh", "-c", "echo $$ >> pids; sleep 100; true"])
    time.sleep(0.05)

def in_pool(job):
    with processes.kill_children_on_signal(), ThreadPoolExecutor(2) as pool:
        for number in range(5):
            pool.submit(job, number)
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_run_applies_cwd_and_env_and_captures_both_streams(tmp_path):
    script = r'echo "$WORD"; pwd -P >&2; printf "\377"; exit 3'
    result = processes.run_process(["/bin/sh", "-c", script], cwd=tmp_path, env={"WORD": "é"})
    assert (result.returncode, result.stdout) == (3, f"é\n{tmp_path.resolve()}\n\ufffd")


def test_concurrent_runs_have_separate_output():
    with processes.kill_children_on_signal(), ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda number: int(processes.run_process(["echo", str(number)]).stdout), range(50))
        assert list(outputs) == list(range(50))


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(EngineError, match=r"Cannot start .*absent"):
        processes.run_process([tmp_path / "absent"])


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
@pytest.mark.parametrize(
    ("call", "at_once"), [("family()", 1), ("in_pool(family)", 2), ("in_pool(like_cmdstanpy)", 2)]
)
def test_signal_kills_only_owned_children(tmp_path, monkeypatch, name, call, at_once):
    monkeypatch.setenv("BBSTAN_CACHE", str(tmp_path))
    processes.get_programs_directory().mkdir()
    shutil.copy("/bin/sh", processes.get_programs_directory())
    script = f"{PRELUDE}\ntry:\n    {call}\nexcept KeyboardInterrupt:\n    processes.run_process(['touch', 'went on'])"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as python:
        unrelated = psutil.Process(int(python.stdout.readline()))
        wait_until(lambda: count_lines(tmp_path / "pids") == at_once)
        family = psutil.Process(python.pid).children(recursive=True)
        try:
            python.send_signal(signal.Signals[name])
            assert python.wait(30) == (0 if name == "SIGINT" else -signal.SIGTERM)
            assert (tmp_path / "went on").exists() == (name == "SIGINT")
            wait_until(lambda: [process for process in family if is_alive(process)] == [unrelated])
        finally:
            python.kill()
            for process in filter(is_alive, family):
                process.kill()


@pytest.fixture
def set_sigterm_handler():
    original_handler = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, original_handler)


def test_returning_handler_leaves_children_running(set_sigterm_handler):
    received_signals = []
    set_sigterm_handler(lambda number, _: received_signals.append(number))
    result = processes.run_process(["sh", "-c", f"kill {os.getpid()}; sleep 0.2; echo finished"])
    assert (received_signals, result.stdout) == ([signal.SIGTERM], "finished\n")


def test_handler_exception_propagates_and_handler_is_restored(set_sigterm_handler):
    def raise_timeout(*_):
        raise TimeoutError

    set_sigterm_handler(raise_timeout)
    with pytest.raises(TimeoutError):
        processes.run_process(["sh", "-c", f"sleep 0.1; kill {os.getpid()}; sleep 100"])
    assert signal.getsignal(signal.SIGTERM) is raise_timeout
    assert processes.run_process(["true"]).returncode == 0


def test_exception_while_reading_kills_the_child():
    with pytest.raises(ValueError, match="enough"), processes.start_process(["sleep", "100"]) as child:
        raise ValueError("enough")
    assert child.returncode == -signal.SIGKILL
