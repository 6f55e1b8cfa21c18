"""The base class of the transformer models."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ..batching.batch import Batch
from .base import Footprint, SequenceModel
from .blocks import BLOCKS, Block, TransformerSettings
from .encoder import Encoder
from .layers import Linear

_INITIALIZED_MODULE_TYPES = (Linear, nn.Linear, nn.Embedding)

# Settings that the papers share: plain Adam, and none of seqrec's extensions.
PAPER_SETTINGS: dict[str, Any] = {
    "learning_rate": 1e-3,
    "weight_decay": 0.0,
    "averaging": 0.0,
    "skip_seen": False,
    "dim": 64,
    "blocks": 2,
    "heads": 2,
    "positions": "learned",
    "batch_size": 256,
}


class Transformer(SequenceModel):
    block_type: ClassVar[type[Block] | None] = None  # overrides the `block` setting

    class Settings(TransformerSettings):
        pass

    settings: Settings

    @classmethod
    def get_unused_settings(cls, settings: Settings) -> dict[str, str]:
        unused_block = {"block": f"{cls.name} sets block_type"} if cls.block_type else {}
        return super().get_unused_settings(settings) | unused_block

    @classmethod
    def footprint(cls, settings: Settings, histories: int) -> Footprint:
        return Footprint(
            weights=(4 + 2 * settings.ff_ratio) * settings.dim**2 * settings.blocks,
            per_token=(8 + 2 * settings.ff_ratio) * settings.dim * (settings.blocks + 1),
        )

    def __init__(self, num_items: int, **settings: Any) -> None:
        super().__init__(num_items, **settings)
        for module in self.modules():
            # Skips frozen weights, which the user supplied, and lazy layers, which have no shape yet.
            if type(module) in _INITIALIZED_MODULE_TYPES and (weight := module.get_parameter("weight")).requires_grad:
                self.initialize_weight(weight)
                if isinstance(module, nn.Linear) and module.bias is not None:
                    nn.init.zeros_(module.bias)

    def initialize_weight(self, weight: Tensor) -> Tensor:
        if self.settings.block == "original":
            return nn.init.xavier_uniform_(weight)
        return super().initialize_weight(weight)

    def add_layers(self) -> None:
        self.encoder = self.make_encoder(self.settings.blocks, causal=self.causal)

    def make_encoder(self, block_count: int, *, causal: bool) -> Encoder:
        return Encoder(self.settings, self.block_type or BLOCKS[self.settings.block], block_count, causal=causal)

    def encode(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        return self.encoder(self.embed(batch), batch, rows)
