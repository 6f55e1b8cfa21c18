"""Compiles kernels in parallel. The first real run would compile them sequentially."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .launch import skip_launches

_MAX_THREADS = 16


class _DryRunMode(TorchFunctionMode):
    """No kernel fills its outputs in a dry run. They are zeroed, to be valid as indices, and not asserted."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch._assert_async:
            return None
        result = func(*args, **kwargs or {})
        return result.zero_() if func in (torch.empty, torch.empty_like, Tensor.new_empty) else result


def precompile_kernels(functions: Iterable[Callable[[], object]]) -> None:
    """Call each function with its kernels compiled in the background and not launched, and wait for the compiler.

    The functions' results are meaningless, and they must have no lasting effect other than through a kernel. Errors are
    left for the real run to raise.
    """
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as executor,
        triton.AsyncCompileMode(executor, ignore_errors=True),
        # Both modes belong to this thread, so the backward pass must stay in it.
        torch.autograd.set_multithreading_enabled(False),
        skip_launches(),
        _DryRunMode(),
    ):
        for function in functions:
            with suppress(Exception):
                function()
