"""Interactive marimo notebooks for a class."""

from importlib.util import find_spec
from pathlib import Path

from bbstan.demos.lessons import LESSONS
from bbstan.errors import MissingDependencyError, StorageError
from bbstan.report import files
from bbstan.runtime.validation import validate_integer


def copy_notebooks(directory: str | Path) -> list[Path]:
    """Copy the notebooks to `directory` and return their paths. If one would overwrite an edited copy, copy none."""
    copies = {Path(directory) / lesson.path.name: lesson.path.read_bytes() for lesson in LESSONS}
    for path, content in copies.items():
        if path.is_file() and path.read_bytes() != content:
            raise StorageError(
                f"{path} exists and differs from the lesson. Move it, or choose another directory."
            )
    for path, content in copies.items():
        files.write_atomically(path, content)
    return list(copies)


def serve_lessons(port: int | None = None, browser: bool = True) -> None:
    """Serve the notebooks on localhost as read-only apps, until interrupted."""
    if find_spec("marimo") is None:
        raise MissingDependencyError('The notebooks need marimo. In the checkout, run: pip install ".[demo]"')
    from bbstan.demos.server import run_server

    run_server(None if port is None else validate_integer("port", port, 1, 65535), browser)
