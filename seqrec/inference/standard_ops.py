"""The ops as plain PyTorch of fixed structure, which ONNX can express for any batch size and length."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.attention.args import AttentionArgs
from ..kernels.attention.dense_weights import compute_dense_weights
from ..kernels.batching import torch_impl as batching
from ..kernels.batching.args import WindowArgs
from ..kernels.layers import torch_impl as layers
from ..kernels.layers.args import AddNormArgs, LinearArgs, RotaryArgs


class StandardOps(TorchFunctionMode):
    """Replaces the registered ops while a model is traced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.embedding_bag and kwargs and kwargs["mode"] == "sum" and args[0].dim() == 2:
            # It would become a loop over the bags.
            bags = args[1][args[0].long()]
            shares = kwargs["per_sample_weights"]
            return (bags if shares is None else bags * shares.unsqueeze(2)).sum(1)
        if getattr(func, "namespace", None) != "seqrec":
            return func(*args, **kwargs or {})
        match name := func.__name__.partition(".")[0]:
            case "attention":
                return (_compute_attention(AttentionArgs(*args)),)
            case "linear":
                return F.linear(*layers.cast_linear_operands(LinearArgs(*args)))
            case "add_layer_norm":
                return layers.add_norm_forward(AddNormArgs(*args))
            case "rotary":
                rotary = RotaryArgs(*args)
                return layers.rotate(rotary, (rotary.q, rotary.k), 1)
            case "gather_windows":
                return batching.gather(WindowArgs(*args))
        raise NotImplementedError(f"the op {name} has no form in ONNX")


def _compute_attention(args: AttentionArgs) -> Tensor:
    weights, v = compute_dense_weights(args)
    assert args.offsets is not None
    tokens = args.q.shape[0]
    lengths = args.offsets[1:] - args.offsets[:-1]
    output = (weights @ v).transpose(1, 2).flatten(0, 1)
    starts = torch.arange(lengths.shape[0]) * weights.shape[2]
    packed = batching.gather(WindowArgs(torch.arange(tokens), starts, lengths, tokens, False, False))
    return output[packed.items] * packed.real[:, None, None]
