"""Transformer blocks over packed tokens, and their settings."""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ..batching.batch import Batch
from ..config.schema import setting
from ..kernels import apply_rotary, flash_packed_attn, fused_linear
from ..kernels.common.dropout import dropout
from .base import SequenceModel
from .layers import Linear, Stream, select_rows
from .rotary import RotaryCosSin


class AttentionSettings(SequenceModel.Settings):
    blocks: int = setting(2, "number of transformer blocks", ge=0, le=64)
    heads: int = setting(2, "number of attention heads", ge=1)

    @property
    def has_blocks(self) -> bool:
        return self.blocks > 0

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.has_blocks and self.dim % self.heads:
            yield f"heads ({self.heads}) must divide dim ({self.dim})."
        if self.has_blocks and self.dim // self.heads > 256:
            yield f"dim / heads must be at most 256, not {self.dim // self.heads}: increase heads."


class TransformerSettings(AttentionSettings):
    ff_ratio: int = setting(4, "width of the feed-forward layer, in multiples of dim", ge=1, le=16)
    block: Literal["pre_norm", "post_norm", "original"] = setting(
        "pre_norm", "LayerNorm placement; original is the SASRec authors' block"
    )
    positions: Literal["rotary", "learned", "none"] = setting("rotary", "position encoding")
    residuals: bool = setting(True, "use residual connections")
    attention_dropout: float = setting(0.0, "dropout on the attention weights", ge=0, lt=1)

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if not self.has_blocks:
            idle |= dict.fromkeys(("heads", "ff_ratio", "residuals", "attention_dropout"), "blocks is 0")
            if self.positions == "rotary":
                idle["positions"] = "rotary positions act in attention, and blocks is 0"
        return idle


class Attention(nn.Module):
    """Attention without parameters. It is a module so that hooks can read the queries and keys."""

    def __init__(self, causal: bool, dropout_p: float) -> None:
        super().__init__()
        self.causal = causal
        self.dropout_p = dropout_p

    def forward(self, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, token_bounds: Tensor | None = None) -> Tensor:
        dropout_p = self.dropout_p if self.training else 0.0
        return flash_packed_attn(q, k, v, offsets, causal=self.causal, dropout_p=dropout_p, token_bounds=token_bounds)


class Block(nn.Module):
    """The layers of a transformer block. A subclass connects them in `forward`.

    Args:
        settings: The model's settings.
        causal: Whether attention is causal.
    """

    ends_in_norm: ClassVar[bool] = False  # if True, the encoder normalizes its input instead of its output
    has_output_projection: ClassVar[bool] = True

    def __init__(self, settings: TransformerSettings, causal: bool) -> None:
        super().__init__()
        self.settings = settings
        dim = settings.dim
        self.attention_norm = nn.LayerNorm(dim)
        self.feed_forward_norm = nn.LayerNorm(dim)
        self.query, self.key, self.value = (Linear(dim, dim) for _ in range(3))
        self.attention = Attention(causal, settings.attention_dropout)
        if self.has_output_projection:
            self.output = Linear(dim, dim)
        self.expand = Linear(dim, settings.ff_ratio * dim)
        self.contract = Linear(settings.ff_ratio * dim, dim)

    def forward(self, stream: Stream, batch: Batch, waves: RotaryCosSin | None, rows: Tensor | None) -> Stream:
        """Apply the block.

        Args:
            stream: [tokens, dim] input states.
            batch: The packed histories.
            waves: Rotary cosines and sines, [tokens, head_dim // 2] each, or None without rotary positions.
            rows: [rows] indices of the tokens whose states to return, or None for all tokens.

        Returns:
            [tokens, dim] or [rows, dim] output states.
        """
        raise NotImplementedError

    def project_qkv(self, x: Tensor) -> tuple[Tensor, ...]:
        """Compute queries, keys and values in one matmul."""
        layers = self.query, self.key, self.value
        weight = torch.cat([layer.weight for layer in layers])
        bias = torch.cat([layer.bias for layer in layers])
        return fused_linear(x, weight, bias).chunk(3, 1)

    def compute_attention(
        self, qkv: Sequence[Tensor], batch: Batch, waves: RotaryCosSin | None, rows: Tensor | None
    ) -> Tensor:
        q, k, v = (x.unflatten(1, (self.settings.heads, -1)) for x in qkv)
        if waves is not None:
            q, k = apply_rotary(q, k, *waves)
        return select_rows(self.attention(q, k, v, batch.offsets, batch.token_bounds).flatten(1), rows)

    def add_residual(self, x: Tensor, branch: Tensor, *, apply_dropout: bool = True) -> Stream:
        """x + dropout(branch)"""
        dropout_p = self.settings.dropout if self.training and apply_dropout else 0.0
        return Stream(branch, x if self.settings.residuals else None, dropout_p)


class PreNormBlock(Block):
    """x + f(norm(x))"""

    def forward(self, stream: Stream, batch: Batch, waves: RotaryCosSin | None, rows: Tensor | None) -> Stream:
        x, normed = stream.add_and_normalize(self.attention_norm, downcast=True)
        attended = self.compute_attention(self.project_qkv(normed), batch, waves, rows)
        stream = self.add_residual(select_rows(x, rows), self.output(attended))
        x, normed = stream.add_and_normalize(self.feed_forward_norm, downcast=True)
        return self.add_residual(x, self.contract(self.expand(normed), activation="gelu"))


class PostNormBlock(Block):
    """norm(x + f(x))"""

    ends_in_norm = True

    def forward(self, stream: Stream, batch: Batch, waves: RotaryCosSin | None, rows: Tensor | None) -> Stream:
        x = stream.total()
        attended = self.compute_attention(self.project_qkv(x), batch, waves, rows)
        _, x = self.add_residual(select_rows(x, rows), self.output(attended)).add_and_normalize(self.attention_norm)
        stream = self.add_residual(x, self.contract(self.expand(x), activation="gelu"))
        _, x = stream.add_and_normalize(self.feed_forward_norm)
        return Stream(x)


class OriginalBlock(Block):
    """The SASRec authors' block: norm(x) + f(norm(x)), with keys and values from the unnormalized input."""

    has_output_projection = False

    def forward(self, stream: Stream, batch: Batch, waves: RotaryCosSin | None, rows: Tensor | None) -> Stream:
        x, normed = stream.add_and_normalize(self.attention_norm)
        attended = self.compute_attention((self.query(normed), self.key(x), self.value(x)), batch, waves, rows)
        stream = self.add_residual(select_rows(normed, rows), attended, apply_dropout=False)
        _, x = stream.add_and_normalize(self.feed_forward_norm)
        # ReLU and dropout commute.
        hidden = dropout(self.expand(x), self.settings.dropout if self.training else 0.0)
        return self.add_residual(x, self.contract(hidden, activation="relu"))


BLOCKS: dict[str, type[Block]] = {"pre_norm": PreNormBlock, "post_norm": PostNormBlock, "original": OriginalBlock}
