"""Compiling with Numba, and keeping the result on disk."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs

# Nothing compiled here allocates or raises, and leaving both out shortens compilation.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_FOR_PYTHON: dict[str, Any] = {"nogil": True, "cache": True, "no_cfunc_wrapper": True}
_FOR_KERNELS: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_lock = threading.RLock()


@cache
def _cache_folder() -> str:
    """Numba keys its cache on the processor and on one source file. Kernels span several."""
    package = Path(__file__).parent
    sources = [Path(__file__), package / "formats/tensor.py", package / "model/layout.py"]
    sources += [package / "model/step.py", *sorted(package.glob("backends/cpu/**/*.py"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_path("halfbyte") / "kernels"
    return str(Path(root) / digest)


@contextmanager
def _own_cache() -> Iterator[None]:
    """Numba reads this setting when a function is decorated, so other users of it are unaffected."""
    config: Any = numba.config
    with _lock:
        before, config.CACHE_DIR = config.CACHE_DIR, _cache_folder()
        try:
            yield
        finally:
            config.CACHE_DIR = before


def inline(function: Callable[..., Any]) -> Any:
    """A helper that only compiled code calls."""
    return numba.njit(**_FOR_KERNELS, **_OPTIONS)(function)


def native(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It runs without the interpreter's lock."""
    with _own_cache():
        return numba.njit(**_FOR_PYTHON, **_OPTIONS)(function)


@cache
def address_of(function: Callable[..., None]) -> int:
    """Compile a function of integers with C's calling convention, for other compiled code to call."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    with _own_cache():
        _compiled.append(numba.cfunc(signature, cache=True, **_OPTIONS)(function))
        return _compiled[-1].address


_compiled: list[Any] = []  # an address is good only while its function lives
