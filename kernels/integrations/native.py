"""Decides when a converted layer runs PyTorch's `scaled_dot_product_attention` (SDPA) instead of the ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention.masks import sum_masks
from ..common.backend import get_current_backend, runs_on_triton

# On a CPU, the PyTorch backend has faster dropout than SDPA, but it has Python overhead and copies every token. It is
# faster from these sizes on.
_MIN_CPU_SCORES = 2**18
_MIN_CPU_KEYS = 80
_MIN_CPU_KEYS_PER_HEAD_DIM = 1.5


def is_exporting() -> bool:
    # In torch 2.11, `is_exporting()` is also true under `torch.compile`, but the flag that it returns eagerly is not.
    exporting = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return exporting or torch.jit.is_tracing()  # type: ignore[attr-defined]


def record_fx_call(layer: nn.Module, arguments: tuple[Any, ...]) -> Any:
    """Record one node, as `torch.fx` does for the layers of `torch.nn`. It would trace into a converted one."""
    tracer = arguments[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), arguments, {})


def should_use_sdpa(q: Tensor, k: Tensor, dropout_p: float) -> bool:
    """True in an export, which must load without seqrec, and under the "auto" backend wherever SDPA is faster."""
    if is_exporting():
        return True
    if get_current_backend() != "auto" or runs_on_triton(q.device, q.dtype):
        return False
    # SDPA has a fused kernel, except on a CPU with dropout.
    if not q.is_cpu or dropout_p == 0:
        return True
    batch, heads, length, head_dim = q.shape
    key_length = k.shape[2]
    has_few_keys = key_length < max(_MIN_CPU_KEYS, _MIN_CPU_KEYS_PER_HEAD_DIM * head_dim)
    return has_few_keys or batch * heads * length * key_length < _MIN_CPU_SCORES


def attend_with_sdpa(
    q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor | None, key_mask: Tensor | None, causal: bool, dropout_p: float
) -> Tensor:
    """The same result as `attend_with_masks`."""
    if causal and key_mask is not None:
        mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).triu(1)
        causal = False
    additive = sum_masks(mask, key_mask)
    return F.scaled_dot_product_attention(
        q, k, v, None if additive is None else additive.to(q.dtype), dropout_p, causal
    )
