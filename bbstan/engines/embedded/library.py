"""stanli's shared library, called with raw addresses. Its Python wrappers cost ten times as much as a small gradient.

A loaded model has two forms, which give the same numbers. A `Handle` uses stanli's API: it loads twice as fast, has
a fast mode and reports warnings, but it crashes on most threads. A `Bridge` uses BridgeStan's API: threads can
share it, and it reports why a call failed.
"""

import ctypes
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import stanli

from bbstan.engines.embedded.messages import summarize_message
from bbstan.errors import EngineError
from bbstan.numerics.arrays import Floats, Ints

# This pass of stanli 0.24 reads past the end of a vector in a loop such as `y[n] ~ normal(vector, s)`, and the
# density is wrong. Over posteriordb it saves only 3% of a gradient's time.
os.environ["STANLI_NO_REROLL"] = "1"

STANLI_VERSION, ABI_VERSION = "0.24.0", 2
"""bbstan uses this release's private structures and MIR format, and corrects its specific faults."""


def check_stanli_version(version: str, abi_version: int) -> None:
    if (version, abi_version) != (STANLI_VERSION, ABI_VERSION):
        raise EngineError(
            f"bbstan needs stanli {STANLI_VERSION} with ABI version {ABI_VERSION}, but found stanli {version} with ABI "
            f"version {abi_version}. Run `pip install --force-reinstall stanli=={STANLI_VERSION}`."
        )


_library = ctypes.CDLL(str(stanli._runtime_lib_path()))
check_stanli_version(stanli.__version__, _library.stanli_abi_version())
_ADDRESS, _FLAG, _TEXT = ctypes.c_void_p, ctypes.c_bool, ctypes.c_char_p
_COUNT, _SEED, _STATUS = ctypes.c_int64, ctypes.c_uint32, ctypes.c_int


def _bind_function(name: str, returns: Any, *arguments: Any) -> Any:
    function = _library[name]
    function.restype, function.argtypes = returns, arguments
    return function


_gradient = _bind_function("stanli_grad", _STATUS, _ADDRESS, _ADDRESS, _ADDRESS, _ADDRESS)
_constrain = _bind_function("stanli_constrain", _STATUS, _ADDRESS, _ADDRESS, _ADDRESS)
_seed_outputs = _bind_function("stanli_wa_seed", None, _ADDRESS, _SEED)
_write_outputs = _bind_function("stanli_wa_row", _STATUS, _ADDRESS, _ADDRESS, _ADDRESS)

_new_bridge = _bind_function("bs_model_construct", _ADDRESS, _TEXT, _SEED, _ADDRESS)
_free_bridge = _bind_function("bs_model_destruct", None, _ADDRESS)
_new_rng = _bind_function("bs_rng_construct", _ADDRESS, _SEED, _ADDRESS)
_free_rng = _bind_function("bs_rng_destruct", None, _ADDRESS)
_free_error = _bind_function("bs_free_error_msg", None, _ADDRESS)
_bridge_density = _bind_function("bs_log_density", _STATUS, _ADDRESS, _FLAG, _FLAG, *[_ADDRESS] * 3)
_bridge_gradient = _bind_function("bs_log_density_gradient", _STATUS, _ADDRESS, _FLAG, _FLAG, *[_ADDRESS] * 4)
_bridge_outputs = _bind_function("bs_param_constrain", _STATUS, _ADDRESS, _FLAG, _FLAG, *[_ADDRESS] * 4)
_bridge_unconstrain = _bind_function("bs_param_unconstrain", _STATUS, *[_ADDRESS] * 4)

# A `Handle` needs Stan's stack for automatic differentiation, which only the thread that loaded the library has.
_thread_state = threading.local()
_thread_state.has_stack = threading.current_thread() is threading.main_thread()


def _run_pending_job(_text: int, _length: int) -> None:
    """Run the job that `_call_with_stack` stored. No other program prints: the inliner removes print statements."""
    if job := vars(_thread_state).pop("job", None):
        job()


_print_callback = ctypes.CFUNCTYPE(None, _ADDRESS, ctypes.c_size_t)(_run_pending_job)
_bind_function("bs_set_print_callback", _STATUS, _ADDRESS, _ADDRESS)(_print_callback, None)

Addresses = Sequence[int]


class LoopNest(NamedTuple):
    """The body of a loop that is not vectorised."""

    upper_bounds: tuple[int | str | None, ...]
    """Of this loop and those around it: a literal, a variable's name, or None for any other expression."""
    expression_count: int


class CompiledProgram(NamedTuple):
    mir: str
    data_names: tuple[str, ...] = ()
    fuses_iterations: bool = True
    retains_loops: bool = True
    """Whether these two optimisations are verified for the program: see `passes/optimizations.py`."""
    has_parameter_branches: bool = False
    can_reject: bool = False
    density_loops: tuple[LoopNest, ...] = ()
    output_loops: tuple[LoopNest, ...] = ()


_load_lock = threading.RLock()


@contextmanager
def _select_optimizations(program: CompiledProgram) -> Iterator[None]:
    """stanli reads these options from the environment while it loads, so only one program loads at a time."""
    options = {} if program.fuses_iterations else {"STANLI_NO_PARTITION": "1"}
    options |= {} if program.retains_loops else {"STANLI_STRUCTURED_LOOPS": "0"}
    with _load_lock:
        os.environ.update(options)
        try:
            yield
        finally:
            for name in options:
                del os.environ[name]


class LoadError(Exception):
    """stanli could not bind a program to its data. The message is stanli's."""


def get_row_addresses(array: Floats, rows: Ints | None = None) -> Sequence[int]:
    """Return the address of each row of a contiguous array, or of the rows with the indices `rows`."""
    start, stride = array.ctypes.data, array[:1].nbytes
    if rows is not None:
        return list((start + rows * stride).tolist())
    return range(start, start + len(array) * stride, stride) if stride else [start] * len(array)


def can_evaluate_handles() -> bool:
    """Return True if this thread may evaluate a `Handle`. Any thread may load it, read its names or sample it."""
    return bool(getattr(_thread_state, "has_stack", False))


@cache
def _load_printing_program() -> "Bridge":
    return Bridge(
        CompiledProgram(stanli.stan_to_mir("parameters { real x; } model { print(x); }")),
        b"{}",
        0,
        with_stack=False,
    )


def _call_with_stack(load: Callable[..., int], *arguments: Any) -> int:
    """Call one of the library's loaders, on any thread.

    Loading folds constants, and some functions need Stan's autodiff stack for that. BridgeStan gives a thread a
    stack only during an evaluation, so the load runs inside the print callback of a trivial program. A load that
    printed would deadlock on the callback's mutex.
    """
    if can_evaluate_handles():
        return load(*arguments)
    printing_program, addresses = _load_printing_program(), []
    _thread_state.job = lambda: addresses.append(load(*arguments))
    printing_program.explain_rejection(np.zeros(1))
    return addresses[0]


class Handle:
    """A program bound to its data. Hold `lock` while evaluating it or sampling from it."""

    _m = None

    def __init__(self, program: CompiledProgram, data: bytes, seed: int, fast: bool = False) -> None:
        self.lock = threading.Lock()
        error, options = ctypes.create_string_buffer(8192), stanli._ModelOpts(seed, 1, fast)
        load = stanli._lib.stanli_model_new_with_opts
        with _select_optimizations(program):
            self._m = _call_with_stack(load, program.mir.encode(), data, options, error, len(error))
        if not self._m:
            raise LoadError(error.value.decode(errors="replace"))
        self.address: int = self._m
        self.dims = self.n_unconstrained = int(stanli._lib.stanli_n_unconstrained(self.address))
        self.warning = (stanli._lib.stanli_warnings(self.address) or b"").decode(errors="replace")

    def parameter_columns(self) -> tuple[str, ...]:
        count, name = stanli._lib.stanli_n_constrained(self.address), stanli._lib.stanli_constrained_name
        return tuple(name(self.address, index).decode() for index in range(count))

    def columns(self) -> tuple[str, ...]:
        """Empty if stanli can write nothing but the parameters."""
        count, name = stanli._lib.stanli_wa_n_columns(self.address), stanli._lib.stanli_wa_column_name
        return tuple(name(self.address, index).decode() for index in range(count))

    def log_densities(self, points: Addresses, values: Addresses, gradients: Addresses | None) -> None:
        """A rejected point gets minus infinity."""
        address = self.address
        with self.lock:
            for point, value, gradient in zip(points, values, gradients or repeat(None), strict=False):
                _gradient(address, point, value, gradient)

    def constrain(self, points: Addresses, rows: Addresses) -> None:
        with self.lock:
            for point, row in zip(points, rows, strict=True):
                _constrain(self.address, point, row)

    def compute_outputs(self, points: Addresses, rows: Addresses, seed: int) -> list[int]:
        """Return a status for each point, which is 0 for success."""
        with self.lock:
            _seed_outputs(self.address, seed)
            return list(map(partial(_write_outputs, self.address), points, rows))

    def __del__(self, free: Any = stanli._lib.stanli_model_free) -> None:  # at exit, `stanli` may be gone
        if self._m:
            free(self._m)


class Bridge:
    """A program bound to its data, through the BridgeStan API. It has the methods of a `Handle`, and more."""

    _address = None

    def __init__(self, program: CompiledProgram, data: bytes, seed: int, with_stack: bool = True) -> None:
        manifest = json.dumps({"build_id": stanli.build_id(), "mir": program.mir, "name": "program"}).encode()
        document = b"".join([b'{"__stanli":', manifest, b"," * (data != b"{}"), memoryview(data)[1:]])
        error = _TEXT()
        load = partial(_call_with_stack, _new_bridge) if with_stack else _new_bridge
        with _select_optimizations(program):
            self._address = load(document, seed, ctypes.byref(error))
        if not self._address:
            raise LoadError(_take_message(error))

    def log_densities(self, points: Addresses, values: Addresses, gradients: Addresses | None) -> None:
        """The output for a rejected point is not written."""
        address = self._address
        if gradients is None:
            for point, value in zip(points, values, strict=True):
                _bridge_density(address, True, True, point, value, None)
        else:
            for point, value, gradient in zip(points, values, gradients, strict=True):
                _bridge_gradient(address, True, True, point, value, gradient, None)

    def constrain(self, points: Addresses, rows: Addresses) -> None:
        for point, row in zip(points, rows, strict=True):
            _bridge_outputs(self._address, False, False, point, row, None, None)

    def compute_outputs(self, points: Addresses, rows: Addresses, seed: int) -> list[int]:
        with _create_rng(seed) as rng:
            write = partial(_bridge_outputs, self._address, True, True)
            return [write(point, row, rng, None) for point, row in zip(points, rows, strict=True)]

    def _explain_failure(self, function: Callable[..., int], *arguments: Any) -> str:
        """Return the error message of a call, or "" if it succeeds."""
        error = _TEXT()
        failed = function(self._address, *arguments, ctypes.byref(error))
        return summarize_message(_take_message(error)) or "Stan gives no reason" if failed else ""

    def explain_rejection(self, point: Floats) -> str:
        point, results = np.array(point, dtype=float), np.empty(1 + len(point))
        addresses = point.ctypes.data, results.ctypes.data, results[1:].ctypes.data
        return self._explain_failure(_bridge_gradient, True, True, *addresses)

    def explain_output_failure(self, point: Floats, width: int, seed: int) -> str:
        point, row = np.array(point, dtype=float), np.empty(width)
        with _create_rng(seed) as rng:
            return self._explain_failure(_bridge_outputs, True, True, point.ctypes.data, row.ctypes.data, rng)

    def unconstrain(self, values_address: int, point_address: int) -> str:
        return self._explain_failure(_bridge_unconstrain, values_address, point_address)

    def __del__(self, free: Any = _free_bridge) -> None:
        if self._address:
            free(self._address)


@contextmanager
def _create_rng(seed: int) -> Iterator[int]:
    address = _new_rng(seed, None)
    try:
        yield address
    finally:
        _free_rng(address)


def _take_message(error: ctypes.c_char_p) -> str:
    """Return the text of a message that the library allocated, and free it."""
    message = (error.value or b"").decode(errors="replace")
    _free_error(error)
    return message
