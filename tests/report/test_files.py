import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bbstan.errors import StorageError
from bbstan.report import directories, files

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
OLD = {"README.md": "old", "a.png": "old", "a.csv": "old"}
NEW = {"README.md": "new", "a.svg": "new", "a.csv": "new"}


def read_directory(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != directories.MANIFEST}


def inject_failure(monkeypatch, owner, name, number, error):
    original, calls = getattr(owner, name), []

    def call_or_raise(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_or_raise)


def test_write_creates_directories_and_default_permissions(tmp_path):
    path = tmp_path / "a/b" / ("n" * 250)
    files.check_writable(path)
    assert read_directory(tmp_path) == {}
    files.write_atomically(path, "é\n")
    (tmp_path / "ordinary").touch()
    assert path.read_bytes() == b"\xc3\xa9\n"
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode


@posix
def test_write_follows_symlinks_and_preserves_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    files.write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert read_directory(tmp_path) == {"real": "new", "link": "new"}
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600


@posix
def test_standard_output_keeps_its_order_in_a_pipe_and_in_a_file(tmp_path):
    script = (
        "from bbstan.report.files import *; print(1); check_writable('/dev/stdout');"
        "write_atomically('/dev/stdout', '2\\n'); print(3)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n2\n3\n"
    with (tmp_path / "out").open("w") as out:
        subprocess.run([sys.executable, "-c", script], stdout=out, check=True)
    assert read_directory(tmp_path) == {"out": "1\n2\n3\n"}


@posix
def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit((tmp_path / "pipe").read_text)
        files.write_atomically(tmp_path / "pipe", "through")
    assert read.result() == "through"


def test_full_disk_preserves_existing_file(tmp_path, monkeypatch):
    files.write_atomically(tmp_path / "a", "old")
    inject_failure(monkeypatch, os, "fsync", 1, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(StorageError, match=r"No space left.*Make room"):
        files.write_atomically(tmp_path / "a", "new")
    assert read_directory(tmp_path) == {"a": "old"}


@pytest.mark.parametrize(
    ("check", "name"),
    [
        (files.check_writable, "."),
        (files.check_writable, "file/below"),
        (files.check_writable, "n" * 300),
        (files.check_report_directory, "file"),
        (files.check_report_directory, "file/below"),
    ],
)
def test_unwritable_path_is_rejected_early(tmp_path, check, name):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Cannot write"):
        check(tmp_path / name)


def test_stale_report_files_are_deleted_and_user_files_preserved(tmp_path):
    files.write_directory(tmp_path, {**OLD, "b.png": "old"})
    user_files = {"notes.txt": "mine", "photo.png": "mine", "b.png": "retouched"}
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    files.check_report_directory(tmp_path)
    files.write_directory(tmp_path, NEW)
    assert read_directory(tmp_path) == NEW | user_files


def test_user_readme_is_not_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for attempt in (files.check_report_directory, lambda directory: files.write_directory(directory, NEW)):
        with pytest.raises(StorageError, match=r"overwrite README\.md.*another directory"):
            attempt(tmp_path)
    assert read_directory(tmp_path) == {"README.md": "mine"}


def test_edited_report_files_are_backed_up(tmp_path, capsys):
    files.write_directory(tmp_path, OLD)
    for edit in ("first", "second"):
        (tmp_path / "README.md").write_text(edit)
        files.write_directory(tmp_path, NEW)
    assert read_directory(tmp_path) == NEW | {"README.edited-1.md": "first", "README.edited-2.md": "second"}
    assert "README.edited-2.md" in capsys.readouterr().err


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("owner", "name", "number"), [(os, "fsync", 2), *((Path, "rename", number) for number in range(1, 9))]
)
def test_failure_at_any_step_rolls_back(tmp_path, monkeypatch, owner, name, number, error):
    files.write_directory(tmp_path, OLD)
    inject_failure(monkeypatch, owner, name, number, error)
    with pytest.raises((StorageError, KeyboardInterrupt)):
        files.write_directory(tmp_path, NEW)
    assert read_directory(tmp_path) == OLD
    files.write_directory(tmp_path, NEW)
    assert read_directory(tmp_path) == NEW


@pytest.mark.parametrize("renames", [2, 4, 6])
def test_write_recovers_from_killed_process(tmp_path, renames):
    files.write_directory(tmp_path, OLD)
    script = f"""
import os, pathlib
from bbstan.report import files
rename, left = pathlib.Path.rename, list(range({renames}))
pathlib.Path.rename = lambda *paths: (left.pop(), rename(*paths)) if left else os._exit(9)
files.write_directory({str(tmp_path)!r}, {NEW})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    files.write_directory(tmp_path, {"README.md": "third"})
    assert read_directory(tmp_path) == {"README.md": "third"}


def test_concurrent_writes_are_atomic(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda contents: files.write_directory(tmp_path / "out", contents), [OLD, NEW] * 8))
    assert read_directory(tmp_path / "out") in (OLD, NEW)


def test_paths_outside_the_directory_are_rejected(tmp_path):
    (tmp_path / "outside").write_text("old")
    out = files.write_directory(tmp_path / "out", OLD)
    manifest = out / directories.MANIFEST
    manifest.write_text(manifest.read_text().replace("a.png", "../outside"))
    files.write_directory(out, NEW)
    with pytest.raises(StorageError, match="plain file name"):
        files.write_directory(out, {"../outside": "new"})
    assert (tmp_path / "outside").read_text() == "old"


def test_import_defers_plotting_and_pandas():
    script = "import sys, bbstan.report.files; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pandas", "jinja2", "plotnine", "matplotlib"} & set(modules)
