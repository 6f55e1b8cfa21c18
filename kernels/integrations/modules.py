"""The ops as `nn.Module`s."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention.ops import flash_bidirectional_attn, flash_causal_attn, flash_packed_attn
from ..losses.ops import chunked_cross_entropy, sampled_bce, sampled_softmax


class FlashSelfAttention(nn.Module):
    """Multi-head self-attention, batch first. It loads the `state_dict` of `nn.MultiheadAttention`.

    Args:
        embed_dim: The size of the input and output vectors.
        num_heads: The number of heads, which divides `embed_dim`.
        dropout: Dropout probability of the attention weights in training, in [0, 1). Default: 0.
        bias: Whether the projections have biases. Default: True.
        causal: Whether a token attends only to itself and earlier tokens.

    Raises:
        ValueError: `num_heads` or `dropout` is invalid.
    """

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, *, causal: bool
    ) -> None:
        super().__init__()
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"num_heads must divide embed_dim, but they are {num_heads} and {embed_dim}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be in [0, 1), not {dropout}")
        self.num_heads = num_heads
        self.dropout = dropout
        self.causal = causal
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * embed_dim, embed_dim)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * embed_dim)) if bias else None
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias)
        if bias:
            nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, key_padding_mask: Tensor | None = None, *, offsets: Tensor | None = None) -> Tensor:
        """Apply the layer to a padded or a packed batch.

        Args:
            x: `[batch, length, embed_dim]`, or `[tokens, embed_dim]` with `offsets`.
            key_padding_mask: `[batch, length]` bool, True at padding. Default: no padding.
            offsets: `[sequences + 1]`, as in `flash_packed_attn`. Default: `x` is a padded batch.

        Returns:
            A tensor with the shape of `x`.

        Raises:
            ValueError: `x` has the wrong shape, or both `key_padding_mask` and `offsets` are passed.
        """
        if x.dim() != (3 if offsets is None else 2) or x.shape[-1] != self.out_proj.in_features:
            raise ValueError(
                f"x must have shape [batch, length, embed_dim], or [tokens, embed_dim] with offsets, where embed_dim "
                f"is {self.out_proj.in_features}, not {list(x.shape)}"
            )
        if offsets is not None and key_padding_mask is not None:
            raise ValueError(f"pass key_padding_mask or offsets, not both; x of shape {list(x.shape)} is packed")
        qkv = F.linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(-1, (3, self.num_heads, -1)).unbind(-3)
        dropout_p = self.dropout if self.training else 0.0
        if offsets is not None:
            q, k, v = qkv
            attended = flash_packed_attn(q, k, v, offsets, causal=self.causal, dropout_p=dropout_p)
        else:
            attend = flash_causal_attn if self.causal else flash_bidirectional_attn
            q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
            attended = attend(q, k, v, key_padding_mask=key_padding_mask, dropout_p=dropout_p).transpose(1, 2)
        return self.out_proj(attended.flatten(-2))


class _ItemLoss(nn.Module):
    def __init__(self, normalize: bool, temperature: float | Tensor, ignore_index: int, reduction: str) -> None:
        super().__init__()
        self.normalize = normalize
        # As a buffer, a constant tensor follows the module to its device.
        if isinstance(temperature, Tensor) and not isinstance(temperature, nn.Parameter):
            self.register_buffer("temperature", temperature, persistent=False)
        self.temperature = temperature
        self.ignore_index = ignore_index
        self.reduction = reduction


class ChunkedCrossEntropyLoss(_ItemLoss):
    """`chunked_cross_entropy` as a module. Call it as `loss(hidden, table, targets, bias=None)`.

    Args:
        normalize: Whether scores are cosines. Default: False.
        temperature: Divides the scores: a positive number, or a tensor of one element. An `nn.Parameter` is registered
            and learned. Default: 1.
        ignore_index: Rows with this target are left out. Default: -100.
        reduction: `"mean"` (default), `"sum"` or `"none"`.
        label_smoothing: As in `F.cross_entropy`. Default: 0.
    """

    def __init__(
        self,
        *,
        normalize: bool = False,
        temperature: float | Tensor = 1.0,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(normalize, temperature, ignore_index, reduction)
        self.label_smoothing = label_smoothing

    def forward(self, hidden: Tensor, table: Tensor, targets: Tensor, bias: Tensor | None = None) -> Tensor:
        return chunked_cross_entropy(
            hidden,
            table,
            targets,
            bias=bias,
            normalize=self.normalize,
            temperature=self.temperature,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            reduction=self.reduction,
        )


class SampledBCELoss(_ItemLoss):
    """`sampled_bce` as a module. Call it as `loss(hidden, table, targets, negatives)`.

    Args:
        positive_weight: The weight of the target's term: a number, or a tensor of one element. Default: 1.
        normalize: Whether scores are cosines. Default: False.
        temperature: Divides the scores: a positive number, or a tensor of one element. An `nn.Parameter` is registered
            and learned. Default: 1.
        ignore_index: Rows with this target are left out. Default: -100.
        reduction: `"mean"` (default), `"sum"` or `"none"`.
        sparse_grad: Whether the gradient of `table` is sparse. Default: False.
    """

    def __init__(
        self,
        *,
        positive_weight: float | Tensor = 1.0,
        normalize: bool = False,
        temperature: float | Tensor = 1.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(normalize, temperature, ignore_index, reduction)
        self.positive_weight = positive_weight
        self.sparse_grad = sparse_grad

    def forward(self, hidden: Tensor, table: Tensor, targets: Tensor, negatives: Tensor) -> Tensor:
        return sampled_bce(
            hidden,
            table,
            targets,
            negatives,
            positive_weight=self.positive_weight,
            sparse_grad=self.sparse_grad,
            normalize=self.normalize,
            temperature=self.temperature,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
        )


class SampledSoftmaxLoss(_ItemLoss):
    """`sampled_softmax` as a module. Call it as `loss(hidden, table, targets, negatives, log_q=None)`.

    Args:
        normalize: Whether scores are cosines. Default: False.
        temperature: Divides the scores: a positive number, or a tensor of one element. An `nn.Parameter` is registered
            and learned. Default: 1.
        ignore_index: Rows with this target are left out. Default: -100.
        reduction: `"mean"` (default), `"sum"` or `"none"`.
        sparse_grad: Whether the gradient of `table` is sparse. Default: False.
    """

    def __init__(
        self,
        *,
        normalize: bool = False,
        temperature: float | Tensor = 1.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        sparse_grad: bool = False,
    ) -> None:
        super().__init__(normalize, temperature, ignore_index, reduction)
        self.sparse_grad = sparse_grad

    def forward(
        self, hidden: Tensor, table: Tensor, targets: Tensor, negatives: Tensor, log_q: Tensor | None = None
    ) -> Tensor:
        return sampled_softmax(
            hidden,
            table,
            targets,
            negatives,
            log_q=log_q,
            normalize=self.normalize,
            temperature=self.temperature,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            sparse_grad=self.sparse_grad,
        )
