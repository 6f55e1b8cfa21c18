"""Restricts the fused inference path of `nn.TransformerEncoderLayer`, which bypasses a converted attention layer.

That path gives NaN for a query with no visible key, and reads a float mask as a bool one, so no masked call takes it.
"""

import torch
from torch import Tensor, nn

from ..common.backend import get_current_backend
from .native import is_exporting, record_fx_call

# Up to this length, the Python overhead that the fused path saves on a CPU outweighs its slower attention.
_MAX_FUSED_LENGTH = 256


def restrict_fused_path(layer: nn.TransformerEncoderLayer) -> None:
    if type(layer) in (nn.TransformerEncoderLayer, FlashEncoderLayer):
        layer.__class__ = FlashEncoderLayer
    else:
        # A subclass keeps its own `forward`, so the fused path is turned off for every call.
        layer.activation_relu_or_gelu = 0


def _allows_fused_path(src: Tensor) -> bool:
    if torch.compiler.is_compiling() or is_exporting() or get_current_backend() != "auto":
        return False
    return src.is_nested or (src.is_cpu and src.shape[-2] <= _MAX_FUSED_LENGTH)


class FlashEncoderLayer(nn.TransformerEncoderLayer):
    """The class of an encoder layer whose attention is converted."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if isinstance(src, torch.fx.Proxy):
            return record_fx_call(self, (src, src_mask, src_key_padding_mask, is_causal))
        is_masked = src_mask is not None or src_key_padding_mask is not None or is_causal
        if not is_masked and _allows_fused_path(src):
            return super().forward(src)
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal))
        return self.norm2(x + self._ff_block(x))
