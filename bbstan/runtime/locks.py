"""File locks on the cache, shared by threads and processes."""

from collections.abc import Iterator
from contextlib import contextmanager

from bbstan.errors import StorageError
from bbstan.runtime.cache import get_cache_directory
from bbstan.runtime.console import log_message
from bbstan.runtime.processes import raise_if_stopping


@contextmanager
def acquire_lock(name: str, waiting_for: str) -> Iterator[None]:
    """Hold the lock `name`, waiting without a timeout. The operating system releases it if its holder dies."""
    announced = False
    while True:
        with try_lock(name, seconds=0.2) as is_acquired:
            if is_acquired:
                yield
                return
        raise_if_stopping()
        if not announced:
            log_message(f"Waiting for {waiting_for} ...")
            announced = True


@contextmanager
def try_lock(name: str, seconds: float = 0) -> Iterator[bool]:
    """Try to acquire the lock `name` within `seconds`, and yield whether it was acquired."""
    from filelock import FileLock, Timeout

    directory = get_cache_directory() / "locks"
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / f"{name}.lock")
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        is_acquired = False
    else:
        is_acquired = True
    try:
        yield is_acquired
    finally:
        lock.release()


def make_cache_error(reason: str | None) -> StorageError:
    """Return the error for a cache that is full or read-only."""
    return StorageError(
        f"Cannot write to the cache {get_cache_directory()}: {reason}. "
        "Make room there, or set BBSTAN_CACHE to a writable directory."
    )
