"""Compiles kernels with numba, and caches their machine code on disk."""

import hashlib
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numpy.typing import NDArray
from platformdirs import user_cache_dir

Array = NDArray[Any]
uint64 = np.uint64

# A kernel never allocates, so it needs no reference counts, which would dominate small calls.
# A call that is not inlined copies every field of every array in its arguments.
JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "forceinline": True, "no_cfunc_wrapper": True}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function for Python to call, on arrays that the caller allocates."""
    if numba.config.DISABLE_JIT:
        return function
    dispatcher = numba.njit(**JIT_OPTIONS)(function)
    dispatcher._cache = _KernelCache(function)
    return cast(F, dispatcher)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels may call, which saves compiling a wrapper for Python."""
    if function.__annotations__.get("return") is Array:  # without reference counts, returning a view needs IR inlining
        return cast(F, numba.njit(inline="always")(function))
    return cast(F, numba.njit(no_cpython_wrapper=True, **JIT_OPTIONS)(function))


class _CacheLocator:
    """Names a kernel's cache directory by `_compute_fingerprint`. The directory need not be writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._path = os.path.join(numba.config.CACHE_DIR or user_cache_dir("bigtx"), _compute_fingerprint(function))

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self:
        return cls(function)

    def get_cache_path(self) -> str:
        return self._path

    def ensure_cache_path(self) -> None:
        os.makedirs(self._path, exist_ok=True)

    def get_source_stamp(self) -> None:
        """The directory's name already covers the source."""

    def get_disambiguator(self) -> str:
        return "kernel"


class _CacheImplementation(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes: ClassVar = [_CacheLocator]


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """numba's cache, in which a corrupt file is a cache miss and a failed write is ignored."""

    _impl_class = _CacheImplementation

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(Exception):  # unpickling a corrupt file can raise anything
            compiled = super().load_overload(signature, target_context)
            # Two processes that save different signatures at the same time can choose the same file name.
            if compiled is None or compiled.signature.args == tuple(signature):
                return compiled
        with suppress(OSError):
            self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def _compute_fingerprint(function: Callable[..., Any]) -> str:
    """Hash all that a kernel's machine code can depend on, since numba notices changes in the kernel's own file only.

    That is its module and, recursively, the kernels, intrinsics, constants and named tuples that the module imports.
    """
    paths = {__file__}
    definitions = {f"boundscheck={numba.config.BOUNDSCHECK}"}
    visited_modules: set[str] = set()
    pending_functions = [function]
    while pending_functions:
        current_function = pending_functions.pop()
        if current_function.__module__ in visited_modules:
            continue
        visited_modules.add(current_function.__module__)
        paths.add(inspect.getfile(current_function))
        for name, value in current_function.__globals__.items():
            if numba.extending.is_jitted(value):
                pending_functions.append(value.py_func)
            elif inspect.isfunction(value) and value.__module__.startswith("bigtx."):
                paths.add(inspect.getfile(value))
            elif inspect.ismodule(value) and value.__name__.startswith("bigtx."):
                paths.add(str(value.__file__))
            elif inspect.isclass(value) and hasattr(value, "_fields"):
                definitions.add(f"{name}={value._fields}")
            elif isinstance(value, int | float | np.number):
                definitions.add(f"{name}={value!r}")
    parts = [*sorted(map(_hash_file, paths)), *sorted(definitions)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:16]


@cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()
