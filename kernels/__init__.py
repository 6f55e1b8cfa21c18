"""Attention, layer, loss and ranking ops for recommendation. Each has a Triton and a PyTorch backend."""

from .attention.bias import RelativeBias
from .attention.ops import flash_bidirectional_attn, flash_causal_attn, flash_packed_attn
from .batching.packing import compute_token_bounds, pack, unpack
from .block.ops import fused_mlp_qkv, fused_norm_qkv
from .common.backend import use_backend
from .integrations.convert import accelerate
from .integrations.modules import ChunkedCrossEntropyLoss, FlashSelfAttention, SampledBCELoss, SampledSoftmaxLoss
from .layers.ops import add_layer_norm, apply_rotary, fused_linear
from .losses.ops import chunked_cross_entropy, sampled_bce, sampled_softmax
from .ranking.args import MISS
from .ranking.ops import target_ranks, top_k_items

__all__ = [
    "MISS",
    "ChunkedCrossEntropyLoss",
    "FlashSelfAttention",
    "RelativeBias",
    "SampledBCELoss",
    "SampledSoftmaxLoss",
    "accelerate",
    "add_layer_norm",
    "apply_rotary",
    "chunked_cross_entropy",
    "compute_token_bounds",
    "flash_bidirectional_attn",
    "flash_causal_attn",
    "flash_packed_attn",
    "fused_linear",
    "fused_mlp_qkv",
    "fused_norm_qkv",
    "pack",
    "sampled_bce",
    "sampled_softmax",
    "target_ranks",
    "top_k_items",
    "unpack",
    "use_backend",
]
