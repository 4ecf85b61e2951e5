"""Interpreter settings for the processes that onnxsmith owns."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader
from types import ModuleType

# Above the number of objects that imports create, so that a small job needs no collection.
_GC_THRESHOLDS = (300_000, 20, 100)
# onnx-ir needs these only for arithmetic on named dimensions, which no job does. SymPy alone would
# be a quarter of a small job's time.
_LAZY_MODULES = frozenset({"sympy", "onnx_ir._symbolic_shapes"})


class _LazyModuleFinder:
    """Defers the execution of `_LAZY_MODULES` to their first attribute access."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in _LAZY_MODULES else None
        if spec and spec.loader:
            spec.loader = LazyLoader(spec.loader)
        return spec


def tune_interpreter() -> None:
    """Reduce the overhead of imports, BLAS and garbage collection, which dominates a small job.

    Call this before NumPy is imported, and only in a process that onnxsmith owns.
    """
    # By default, NumPy's idle BLAS threads busy-wait for 0.1 s.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # By default, the collector rescans every module and graph node repeatedly, and again at exit.
    gc.set_threshold(*_GC_THRESHOLDS)
    atexit.register(gc.freeze)
    sys.meta_path.insert(0, _LazyModuleFinder())
