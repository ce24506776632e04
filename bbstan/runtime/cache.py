"""The location of the cache, which holds only files that can be rebuilt."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return `BBSTAN_CACHE`, or else the user's cache directory for bbstan. It may not exist yet."""
    return Path(os.environ.get("BBSTAN_CACHE") or user_cache_path("bbstan", appauthor=False)).absolute()
