"""A stack of blocks over packed tokens."""

from torch import Tensor, nn

from ..batching.batch import Batch
from .blocks import Block, TransformerSettings
from .fused_blocks import can_fuse_blocks, run_fused_blocks
from .layers import Stream, select_rows
from .rotary import RotaryEmbedding


class Encoder(nn.Module):
    """Positions, blocks and a LayerNorm. Positions count back from each history's newest event."""

    def __init__(
        self, settings: TransformerSettings, block_type: type[Block], block_count: int, *, causal: bool
    ) -> None:
        super().__init__()
        self.settings = settings
        self.norm_first = block_type.ends_in_norm
        is_learned = settings.positions == "learned"
        is_rotary = settings.positions == "rotary" and block_count > 0
        self.positions = nn.Embedding(settings.max_len, settings.dim) if is_learned else None
        self.rotary = RotaryEmbedding(settings.max_len, settings.dim // settings.heads) if is_rotary else None
        self.blocks = nn.ModuleList(block_type(settings, causal) for _ in range(block_count))
        self.norm = nn.LayerNorm(settings.dim)

    def forward(self, x: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Map x, [tokens, dim], to the states of all tokens, or of `rows`, which saves work in the last block."""
        if self.positions is not None:
            x = x + select_rows(self.positions.weight, batch.ages)
        rotary = None if self.rotary is None else self.rotary(batch)
        if can_fuse_blocks(self.blocks, self.norm):
            return run_fused_blocks(self.blocks, self.norm, x, batch, rotary, rows)
        if self.norm_first:
            _, x = Stream(x).add_and_normalize(self.norm)
        dropout_p = self.settings.dropout if self.training else 0.0
        stream = Stream(x if self.blocks else select_rows(x, rows), None, dropout_p)
        for depth, block in enumerate(self.blocks, 1):
            stream = block(stream, batch, rotary, rows if depth == len(self.blocks) else None)
        return stream.total() if self.norm_first else stream.add_and_normalize(self.norm)[1]
