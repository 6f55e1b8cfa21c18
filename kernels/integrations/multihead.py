"""`nn.MultiheadAttention` on the attention ops."""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention.ops import MAX_HEAD_DIM, attend_with_masks
from .native import attend_with_sdpa, is_exporting, record_fx_call, should_use_sdpa


def convert_multihead_attention(layer: nn.MultiheadAttention) -> str | None:
    """Switch `layer` to the ops. Returns None, or the reason why it keeps its attention."""
    if type(layer) not in (nn.MultiheadAttention, FlashMultiheadAttention):
        return "it is a subclass of nn.MultiheadAttention"
    if layer.bias_k is not None or layer.add_zero_attn:
        return "it has add_bias_kv or add_zero_attn"
    if layer.head_dim > MAX_HEAD_DIM:
        return f"head_dim {layer.head_dim} is above {MAX_HEAD_DIM}"
    if layer.dropout >= 1:
        return f"dropout {layer.dropout} is not below 1"
    layer.__class__ = FlashMultiheadAttention
    return None


class NoWeights:
    """A placeholder for the attention weights, which `need_weights` asks for by default and few callers read."""

    def _raise_unavailable(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "The attention weights do not exist: `accelerate` has replaced this layer with kernels that never store "
            "them. To read them, call `nn.MultiheadAttention.forward(layer, ...)`, or accelerate only the other layers."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._raise_unavailable()

    __torch_function__: Any = classmethod(lambda cls, *_, **__: cls()._raise_unavailable())
    __getitem__ = __iter__ = __len__ = __array__ = __matmul__ = __gt__ = __lt__ = __neg__ = _raise_unavailable
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _raise_unavailable


class FlashMultiheadAttention(nn.MultiheadAttention):
    """The class of a converted layer. It cannot tell self-attention from cross-attention, so it skips no query."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Any]:
        arguments = (query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        if isinstance(query, torch.fx.Proxy):
            return record_fx_call(self, arguments)
        if query.is_nested:
            return super().forward(*arguments)
        q, k, v = (
            tokens.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for tokens in self._project(query, key, value)
        )
        (batch, heads, length, _) = q.shape
        key_length = k.shape[2]
        # With two lengths, torch's causal mask starts at the first key and that of the ops ends at the last.
        causal = bool(is_causal and length == key_length)
        if is_causal and not causal and attn_mask is None:
            raise ValueError(f"is_causal needs attn_mask if query and key differ in length: {length} and {key_length}")
        mask = None
        if attn_mask is not None and not causal:
            if attn_mask.shape not in ((length, key_length), (batch * heads, length, key_length)):
                raise ValueError(
                    f"attn_mask must have shape {[length, key_length]} or {[batch * heads, length, key_length]}, "
                    f"not {list(attn_mask.shape)}"
                )
            mask = attn_mask[None, None] if attn_mask.dim() == 2 else attn_mask.unflatten(0, (batch, heads))
        key_mask = None
        if key_padding_mask is not None:
            expected_shape = (key_length,) if query.dim() == 2 else (batch, key_length)
            if key_padding_mask.shape != expected_shape:
                raise ValueError(
                    f"key_padding_mask must have shape {list(expected_shape)}, not {list(key_padding_mask.shape)}"
                )
            key_mask = key_padding_mask.reshape(batch, 1, 1, key_length)
        dropout_p = self.dropout if self.training else 0.0
        attend = attend_with_sdpa if should_use_sdpa(q, k, dropout_p) else attend_with_masks
        attended = attend(q, k, v, mask=mask, key_mask=key_mask, causal=causal, dropout_p=dropout_p)
        attended = attended.permute((0, 2, 1, 3) if self.batch_first or query.dim() == 2 else (2, 0, 1, 3)).flatten(2)
        out = F.linear(attended[0] if query.dim() == 2 else attended, self.out_proj.weight, self.out_proj.bias)
        if not need_weights:
            return out, None
        # An exported graph can only return tensors.
        return out, super().forward(*arguments)[1] if is_exporting() else NoWeights()

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "torch.jit.script cannot compile a layer that `accelerate` has converted. Use torch.export or "
            "torch.jit.trace, or load the state_dict into a model that has not been accelerated, and script that."
        )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Return three [batch, length, embed_dim] tensors."""
        packed = self.in_proj_weight
        biases = self.in_proj_bias
        # Projections of one tensor share a matmul, with the same result.
        if packed is not None and query is key and key is value:
            return self._apply_linear(query, packed, biases).chunk(3, -1)
        if packed is not None and key is value:
            sizes = [self.embed_dim, 2 * self.embed_dim]
            query_weight, pair_weight = packed.split(sizes)
            query_bias, pair_bias = (None, None) if biases is None else biases.split(sizes)
            return self._apply_linear(query, query_weight, query_bias), *self._apply_linear(
                key, pair_weight, pair_bias
            ).chunk(2, -1)
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        return tuple(
            map(self._apply_linear, (query, key, value), weights, [None] * 3 if biases is None else biases.chunk(3))
        )

    def _apply_linear(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the projection batch first."""
        if tokens.dim() == 2:
            return F.linear(tokens, weight, bias).unsqueeze(0)
        if self.batch_first:
            return F.linear(tokens, weight, bias)
        if tokens.is_cpu:
            # The PyTorch backend would otherwise transpose each projection in both passes.
            return F.linear(tokens.transpose(0, 1), weight, bias)
        return F.linear(tokens, weight, bias).transpose(0, 1)
