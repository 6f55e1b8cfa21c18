"""Chooses the device and the precision, and prepares the machine."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from ..config.settings import Settings
from ..errors import SeqrecError
from ..kernels.common.arithmetic import CPU_HAS_BFLOAT16
from ..kernels.common.backend import INTERPRETED, find_unavailable_reason, use_backend


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            rank = os.environ.get("LOCAL_RANK")
            device = torch.device("cuda", torch.cuda.current_device() if rank is None else int(rank))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SeqrecError(f"Cannot use device {name!r}: {str(error).splitlines()[0][:200]}") from error
    return device


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and CPU_HAS_BFLOAT16


def check_backend(backend: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    if backend == "triton" and (reason := find_unavailable_reason(device, dtype)):
        raise SeqrecError(f"backend 'triton' cannot run: {reason}.")


def use_backend_setting(name: str) -> AbstractContextManager[None]:
    """A setting of "auto" keeps the backend of an enclosing `use_backend`."""
    return nullcontext() if name == "auto" else use_backend(name)


def resolve_device_settings(settings: Settings) -> Settings:
    """Resolve device and precision, and check that the backend can run."""
    device = choose_device(settings.device)
    precision = settings.precision
    if precision == "auto":
        # The interpreter has no bfloat16, and naming a backend on a CPU is for comparing with it.
        is_reference_run = INTERPRETED or (device.type == "cpu" and settings.backend != "auto")
        precision = "bfloat16" if has_fast_bfloat16(device) and not is_reference_run else "float32"
    check_backend(settings.backend, device, getattr(torch, precision))
    return replace(settings, device=str(device), precision=precision)


def keep_freed_memory() -> None:
    """Let glibc keep 256 MB of freed memory. It otherwise returns a step's tensors and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**28)
        mallopt(mmap_threshold, 2**25)
