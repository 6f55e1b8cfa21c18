"""Wrappers of the fused ops, for the blocks."""

from typing import NamedTuple

from torch import Tensor, nn

from ..kernels import add_layer_norm, fused_linear
from ..kernels.common.dropout import dropout


class Linear(nn.Linear):
    def forward(self, x: Tensor, activation: str = "none") -> Tensor:
        """Return linear(activation(x))."""
        return fused_linear(x, self.weight, self.bias, activation=activation)


def select_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    """Return x[rows], or x if `rows` is None. On a GPU, the backward of indexing or embedding would sort `rows`."""
    return x if rows is None else x.index_select(0, rows)


class Stream(NamedTuple):
    """Token states, residual + dropout(branch), with the addition deferred to the next LayerNorm's kernel.

    Attributes:
        branch: [tokens, dim] output of the last layer. `Stream(x)` wraps a plain tensor.
        residual: [tokens, dim]. Default: none.
        dropout_p: Dropout probability of `branch`. Default: 0.
    """

    branch: Tensor
    residual: Tensor | None = None
    dropout_p: float = 0.0

    def add_and_normalize(self, norm: nn.LayerNorm, *, downcast: bool = False) -> tuple[Tensor, Tensor]:
        """Return the states and `norm` of them. Use `downcast` if only a `Linear` reads the normalized states."""
        return add_layer_norm(
            self.branch,
            self.residual,
            norm.weight,
            norm.bias,
            dropout_p=self.dropout_p,
            eps=norm.eps,
            downcast=downcast,
        )

    def total(self) -> Tensor:
        """Return the states as a [tokens, dim] tensor."""
        branch = dropout(self.branch, self.dropout_p)
        return branch if self.residual is None else self.residual + branch
