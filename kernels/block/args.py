"""The arguments and outputs of the fused block ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.registry import Grads, allocate_grads_like

# The (weight, bias) of a linear layer or a LayerNorm.
Affine = tuple[Tensor | None, Tensor | None]
# The inputs with a gradient come first in `BlockArgs`: x, attended, and a weight and a bias for each of eight layers.
DIFFERENTIABLE_INPUT_COUNT = 18


class BlockArgs(NamedTuple):
    """The arguments of either op. Without `attended` there is no MLP, and without `query_weight` no projection."""

    x: Tensor  # [rows, dim]: the input of the first block, or the residual
    attended: Tensor | None  # [rows, dim]
    output_weight: Tensor | None
    output_bias: Tensor | None
    mlp_norm_weight: Tensor | None
    mlp_norm_bias: Tensor | None
    expand_weight: Tensor | None
    expand_bias: Tensor | None
    contract_weight: Tensor | None
    contract_bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    query_weight: Tensor | None
    query_bias: Tensor | None
    key_weight: Tensor | None
    key_bias: Tensor | None
    value_weight: Tensor | None
    value_bias: Tensor | None
    # The six matrices in `dtype`, which are what the kernels read.
    output_matrix: Tensor | None
    expand_matrix: Tensor | None
    contract_matrix: Tensor | None
    query_matrix: Tensor | None
    key_matrix: Tensor | None
    value_matrix: Tensor | None
    cos: Tensor | None  # [rows, head_dim // 2]
    sin: Tensor | None
    dropout_seeds: Tensor | None  # [1 or 2, rows + dim]: for each dropout, the seeds of the rows and of the columns
    heads: int
    dropout_p: float
    eps: float
    post_norm: bool
    dtype: torch.dtype  # of the matmuls
    state_dtype: torch.dtype  # of the residual stream
    x_dtype: torch.dtype  # the backward pass does not keep x
    needs_backward: bool
    triton: bool

    @property
    def outputs_norm(self) -> bool:
        """Whether `BlockOutputs.states` is the output of the last norm, rather than its input."""
        return self.post_norm or self.query_weight is None

    def allocate_outputs(self) -> "BlockOutputs":
        rows, dim = self.x.shape
        has_qkv = self.query_weight is not None
        saves_mlp = self.needs_backward and self.attended is not None
        mlp_dim = 0 if self.expand_weight is None else self.expand_weight.shape[0]

        def allocate(needed: bool, dtype: torch.dtype, width: int = dim) -> Tensor | None:
            return self.x.new_empty(rows, width, dtype=dtype) if needed else None

        return BlockOutputs(
            states=self.x.new_empty(rows, dim, dtype=self.state_dtype),
            q=allocate(has_qkv, self.dtype),
            k=allocate(has_qkv, self.dtype),
            v=allocate(has_qkv, self.dtype),
            mlp_norm_input=allocate(saves_mlp, self.state_dtype),
            mlp_input=allocate(saves_mlp, self.dtype),
            pre_activation=allocate(saves_mlp, self.dtype, mlp_dim),
            norm_input=allocate(self.needs_backward and self.outputs_norm, self.state_dtype),
            qkv_input=allocate(self.needs_backward and has_qkv, self.dtype),
        )

    def allocate_grads(self, outputs: "BlockOutputs", _output_grads: Grads, needs: Sequence[bool]) -> Grads:
        dx = torch.empty_like(outputs.states, dtype=self.x_dtype) if needs[0] else None
        other_inputs: Any = self[1:DIFFERENTIABLE_INPUT_COUNT]
        return [dx, *allocate_grads_like(other_inputs, needs[1:])]


class BlockOutputs(NamedTuple):
    """Each is [rows, dim] but `pre_activation`, which is [rows, mlp_dim]. The last five are for the backward pass."""

    states: Tensor
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    mlp_norm_input: Tensor | None
    mlp_input: Tensor | None
    pre_activation: Tensor | None
    norm_input: Tensor | None  # None where it is `states`
    qkv_input: Tensor | None
