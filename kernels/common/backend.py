"""Selects the backend of an op: the Triton kernels or PyTorch."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import torch

BACKENDS = ("auto", "triton", "torch")
_HAS_TRITON = find_spec("triton") is not None
# Triton reads this variable once too, when it is imported.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class _ThreadBackend(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


# Not ContextVars, which Dynamo cannot trace.
_thread_backend = _ThreadBackend()
_process_backend = "auto"
_open_contexts: dict[tuple[int, object], str] = {}  # by thread, oldest first
_lock = threading.Lock()


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Select the backend of the ops that run inside this context.

    A thread uses its innermost context or, outside any, the newest one that is open in the process.

    Args:
        name: "triton", "torch", or "auto", which is the default outside any context.

    Returns:
        A context manager.

    Raises:
        ValueError: `name` is not one of these three.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    context_key = threading.get_ident(), object()
    _set_context(context_key, name)
    try:
        yield
    finally:
        _set_context(context_key, None)


def _set_context(context_key: tuple[int, object], name: str | None) -> None:
    """Open a context, or close it if `name` is None. Threads and generators may close theirs in any order."""
    global _process_backend
    with _lock:
        if name is None:
            del _open_contexts[context_key]
        else:
            _open_contexts[context_key] = name
        _process_backend = ["auto", *_open_contexts.values()][-1]
        thread_names = [name for key, name in _open_contexts.items() if key[0] == threading.get_ident()]
        _thread_backend.name = thread_names[-1] if thread_names else None


def get_current_backend() -> str:
    return _thread_backend.name or _process_backend


@cache
def find_device_unavailable_reason(device: torch.device) -> str | None:
    if not _HAS_TRITON:
        return "the triton package is not installed (it is built for Linux only)"
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return (
            f"the tensors are on {device.type}, not on a GPU. To run the kernels slowly on a CPU, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"the GPU's compute capability is {torch.cuda.get_device_capability(device)}, and Triton needs (8, 0)"
    try:
        from .launch import probe_launch

        probe_launch(device)
    except Exception as error:  # whatever the toolchain raises
        reason = (
            f"Triton cannot build a kernel here ({type(error).__name__}: {str(error).strip()[:300]}). "
            "It needs a C compiler, Python's headers and the GPU's driver library"
        )
        warnings.warn(f"seqrec falls back to its slower PyTorch backend: {reason}.", stacklevel=1)
        return reason
    return None


def find_unavailable_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the Triton kernels cannot run here, or None if they can."""
    if dtype == torch.float64:
        return "the kernels take float32, float16 and bfloat16, not float64"
    if INTERPRETED and dtype == torch.bfloat16:
        return "Triton's interpreter multiplies bfloat16 matrices wrongly; use float32 or float16"
    return find_device_unavailable_reason(device)


# What `torch.compiler.assume_constant_result` sets. Calling that would import Dynamo, which takes a second.
vars(find_unavailable_reason)["_dynamo_marked_constant"] = True


def runs_on_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Resolve the current backend for one call."""
    backend = get_current_backend()
    if backend == "torch":
        return False
    unavailable_reason = find_unavailable_reason(device, dtype)
    if backend == "auto":
        return unavailable_reason is None and not INTERPRETED
    if unavailable_reason is not None:
        raise RuntimeError(f"the triton backend cannot run: {unavailable_reason}")
    return True
