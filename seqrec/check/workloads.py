"""A typical recommender call of each op, and a baseline that does the same work in native PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels

WorkloadFunction = Callable[..., Any]  # maps a workload's inputs to one or more tensors


class WorkloadSizes(NamedTuple):
    history_count: int
    max_length: int  # history lengths are evenly spaced from 1 to this
    dim: int
    head_count: int
    item_count: int
    negative_count: int

    @property
    def token_count(self) -> int:
        return int(self.compute_lengths().sum())

    def compute_lengths(self) -> Tensor:
        return torch.linspace(self.max_length, 1, self.history_count).round().long()


class Workload(NamedTuple):
    name: str
    op: WorkloadFunction
    baseline: WorkloadFunction
    inputs: list[Tensor]
    grads: list[Tensor]  # gradients of the outputs. Empty if there is no backward pass
    composed: WorkloadFunction | None = None  # the same work as a fused op, composed of the layer ops

    def run(self, function: WorkloadFunction) -> list[Tensor]:
        """Return the outputs, followed by the input gradients."""
        outputs = function(*self.inputs)
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        return [*outputs, *torch.autograd.grad(outputs, self.inputs, self.grads)] if self.grads else outputs


class WorkloadFactory(NamedTuple):
    sizes: WorkloadSizes
    device: torch.device
    dtype: torch.dtype

    def make_floats(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, device=self.device).mul_(scale).to(dtype or self.dtype)

    def make_item_ids(self, *shape: int) -> Tensor:
        return torch.randint(self.sizes.item_count, shape, device=self.device)

    def make_attention(self, layout: str, *, causal: bool = True, dropout_p: float = 0.0) -> Workload:
        """`layout` is "padded", "packed" or "full". The baseline always runs on padded tensors."""
        history_count, max_length, dim, head_count, *_ = self.sizes
        lengths = self.sizes.compute_lengths().to(self.device)
        limits = max_length if layout == "full" else lengths.unsqueeze(1)
        is_valid = (torch.arange(max_length, device=self.device) < limits).expand(history_count, max_length)
        # Padding is on the right, where a causal mask hides it.
        mask = None if causal or layout == "full" else is_valid[:, None, None]
        baseline: WorkloadFunction = partial(
            F.scaled_dot_product_attention, attn_mask=mask, dropout_p=dropout_p, is_causal=causal
        )
        tensors = [
            self.make_floats(history_count, max_length, head_count, dim // head_count) * is_valid[..., None, None]
            for _ in range(4)
        ]
        if layout == "packed":
            offsets = F.pad(lengths.cumsum(0), (1, 0))
            token_indices = is_valid.flatten().nonzero().squeeze(1)
            op = partial(kernels.flash_packed_attn, offsets=offsets, causal=causal, dropout_p=dropout_p)
            baseline = partial(_attend_padded, baseline, token_indices, is_valid.shape)
            tensors = [x[is_valid] for x in tensors]
        else:
            attend = kernels.flash_causal_attn if causal else kernels.flash_bidirectional_attn
            op = partial(attend, key_padding_mask=None if layout == "full" else ~is_valid, dropout_p=dropout_p)
            tensors = [x.transpose(1, 2) for x in tensors]
            baseline = (
                baseline
                if layout == "full"
                else partial(_attend_and_zero_padding, ~is_valid[:, None, :, None], baseline)
            )
        name = f"{'causal' if causal else 'bidirectional'} attention, {layout}"
        return Workload(name, op, baseline, _require_grad(*tensors[:3]), tensors[3:])

    def _make_loss(
        self, name: str, op: WorkloadFunction, baseline: WorkloadFunction, *extra_inputs: Tensor
    ) -> Workload:
        dim = self.sizes.dim
        inputs = (
            self.make_floats(self.sizes.token_count, dim),
            self.make_floats(self.sizes.item_count, dim, scale=dim**-0.5),
            *extra_inputs,
        )
        return Workload(name, op, baseline, _require_grad(*inputs), [torch.ones((), device=self.device)])

    def make_full_softmax(self, *, masked: bool = False) -> Workload:
        """`masked` adds a bias and `exclude_bits`."""
        targets = self.make_item_ids(self.sizes.token_count)
        item_count = self.sizes.item_count
        if not masked:
            op = partial(kernels.chunked_cross_entropy, targets=targets)
            return self._make_loss("full softmax", op, lambda h, table: F.cross_entropy((h @ table.T).float(), targets))
        bits = torch.randint(2**16, (-(-item_count // 32), len(targets)), dtype=torch.int32, device=self.device).T
        columns = torch.arange(item_count, device=self.device)
        excluded = (bits[:, columns // 32] >> columns.int() % 32 & 1 == 1) & (columns != targets.unsqueeze(1))
        return self._make_loss(
            "full softmax, bias and exclusions",
            lambda h, table, bias: kernels.chunked_cross_entropy(h, table, targets, bias=bias, exclude_bits=bits),
            lambda *x: F.cross_entropy(F.linear(*x).masked_fill(excluded, -torch.inf).float(), targets),
            self.make_floats(item_count),
        )

    def make_sampled_loss(self, *, softmax: bool, shared: bool) -> Workload:
        token_count = self.sizes.token_count
        ids: dict[str, Any] = {
            "targets": self.make_item_ids(token_count),
            "negatives": self.make_item_ids(1 if shared else token_count, self.sizes.negative_count),
        }
        name = f"sampled {'softmax' if softmax else 'BCE'}, {'shared' if shared else 'per-row'} negatives"
        op: WorkloadFunction = kernels.sampled_softmax if softmax else kernels.sampled_bce
        return self._make_loss(name, partial(op, **ids), partial(compute_baseline_sampled_loss, softmax=softmax, **ids))

    def make_linear(
        self, in_features: int, out_features: int, activation: str = "none", x_dtype: torch.dtype | None = None
    ) -> Workload:
        """The weights are float32, as under autocast."""
        token_count = self.sizes.token_count
        activate = (lambda x: x) if activation == "none" else getattr(F, activation)
        weight = self.make_floats(out_features, in_features, scale=in_features**-0.5, dtype=torch.float32)
        x = self.make_floats(token_count, in_features, dtype=x_dtype)
        inputs = _require_grad(x, weight, self.make_floats(out_features, dtype=torch.float32))
        return Workload(
            f"linear, {in_features} to {out_features}" + (f", {activation}" if activation != "none" else ""),
            self._wrap_autocast(partial(kernels.fused_linear, activation=activation)),
            self._wrap_autocast(lambda x, weight, bias: F.linear(activate(x), weight, bias)),
            inputs,
            [self.make_floats(token_count, out_features)],
        )

    def make_add_layer_norm(self, dropout_p: float) -> Workload:
        """The residual is float32, as under autocast."""
        shape = (self.sizes.token_count, self.sizes.dim)
        dim = self.sizes.dim

        def run_baseline(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
            total = residual + F.dropout(x, dropout_p)
            return total, F.layer_norm(total, (dim,), weight, bias).to(self.dtype)

        make_float32 = partial(self.make_floats, dtype=torch.float32)
        op = self._wrap_autocast(partial(kernels.add_layer_norm, dropout_p=dropout_p, downcast=True))
        inputs = _require_grad(self.make_floats(*shape), make_float32(*shape), make_float32(dim), make_float32(dim))
        grads = [make_float32(*shape), self.make_floats(*shape)]
        return Workload("dropout, residual and LayerNorm", op, run_baseline, inputs, grads)

    def make_rotary(self) -> Workload:
        token_count = self.sizes.token_count
        head_count = self.sizes.head_count
        head_dim = self.sizes.dim // self.sizes.head_count
        angles = self.make_floats(token_count, head_dim // 2, scale=3, dtype=torch.float32)
        rotate = _make_rotation(angles, self.dtype)
        q, k, *grads = (self.make_floats(token_count, head_count, head_dim) for _ in range(4))
        op = partial(kernels.apply_rotary, cos=angles.cos(), sin=angles.sin())
        return Workload("rotary positions", op, lambda q, k: (rotate(q), rotate(k)), _require_grad(q, k), grads)

    def make_block(self, dropout_p: float) -> Workload:
        """A pre-norm transformer block, with rotary positions and float32 weights."""
        token_count = self.sizes.token_count
        dim = self.sizes.dim
        head_count = self.sizes.head_count
        make_float32 = partial(self.make_floats, dtype=torch.float32)
        inputs = [self.make_floats(token_count, dim), make_float32(token_count, dim)]
        for shape in ((dim, dim), (dim,), (4 * dim, dim), (dim, 4 * dim), (dim,), (3 * dim, dim)):
            inputs += [make_float32(*shape, scale=shape[-1] ** -0.5) + (len(shape) == 1), make_float32(shape[0])]
        angles = make_float32(token_count, dim // head_count // 2, scale=3)
        rotary = (angles.cos(), angles.sin())
        rotate = _make_rotation(angles, self.dtype)
        # Three projections, as a model stores them.
        inputs[-2:] = [x.clone() for pair in zip(inputs[-2].chunk(3), inputs[-1].chunk(3), strict=True) for x in pair]

        def run_fused(attended: Tensor, states: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
            output, mlp_norm, expand, contract, norm, *qkv = zip(parameters[::2], parameters[1::2], strict=True)
            layers = output, mlp_norm, expand, contract, norm
            return kernels.fused_mlp_qkv(attended, states, *layers, qkv, head_count, rotary=rotary, dropout_p=dropout_p)

        def run_baseline(
            attended: Tensor, x: Tensor, *parameters: Tensor, composed: bool = False
        ) -> tuple[Tensor, ...]:
            output, mlp_norm, expand, contract, norm = zip(parameters[:10:2], parameters[1:10:2], strict=True)
            qkv = torch.cat(parameters[10::2]), torch.cat(parameters[11::2])
            if composed:
                linear = kernels.fused_linear
                add_norm = partial(kernels.add_layer_norm, dropout_p=dropout_p, downcast=True)
                x, normed = add_norm(linear(attended, *output), x, *mlp_norm)
                x, normed = add_norm(linear(linear(normed, *expand), *contract, activation="gelu"), x, *norm)
                q, k, v = linear(normed, *qkv).unflatten(1, (3, head_count, -1)).unbind(1)
                return x, *kernels.apply_rotary(q, k, *rotary), v
            x = x + F.dropout(F.linear(attended, *output), dropout_p)
            hidden = F.gelu(F.linear(F.layer_norm(x, (dim,), *mlp_norm), *expand))
            x = x + F.dropout(F.linear(hidden, *contract), dropout_p)
            q, k, v = F.linear(F.layer_norm(x, (dim,), *norm), *qkv).unflatten(1, (3, head_count, -1)).unbind(1)
            return x, rotate(q), rotate(k), v

        grads = [make_float32(token_count, dim)]
        grads += [self.make_floats(token_count, head_count, dim // head_count) for _ in range(3)]
        functions: list[WorkloadFunction] = [run_fused, run_baseline, partial(run_baseline, composed=True)]
        fused, native, composed = map(self._wrap_autocast, functions)
        return Workload("transformer block", fused, native, _require_grad(*inputs), grads, composed)

    def make_ranking(self, k: int | None) -> Workload:
        """Top `k` scores, or the targets' ranks if `k` is None. Runs in float32, as inference does."""
        user_count = self.sizes.history_count
        item_count = self.sizes.item_count
        inputs = [self.make_floats(count, self.sizes.dim, dtype=torch.float32) for count in (user_count, item_count)]
        targets = self.make_item_ids(user_count)
        shifts = 1 + self.make_item_ids(user_count, self.sizes.max_length) % (item_count - 1)
        exclude = (targets.unsqueeze(1) + shifts) % item_count

        def run_baseline(hidden: Tensor, table: Tensor) -> Tensor:
            scores = (hidden @ table.T).scatter_(1, exclude, -torch.inf)
            return scores.topk(k).values if k else (scores >= scores.gather(1, targets.unsqueeze(1))).sum(1)

        if k is None:
            op = partial(kernels.target_ranks, targets=targets, exclude=exclude)
            return Workload("ranks", op, run_baseline, inputs, [])
        return Workload(
            f"top {k}", lambda h, table: kernels.top_k_items(h, table, k, exclude=exclude)[0], run_baseline, inputs, []
        )

    def _wrap_autocast(self, function: WorkloadFunction) -> WorkloadFunction:
        if self.dtype == torch.float32:
            return function
        # A CUDA graph cannot hold autocast's cache of weights.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)(function)


def generate_workloads(
    sizes: WorkloadSizes, device: torch.device, dtype: torch.dtype, *, dropout_p: float
) -> Iterator[Workload]:
    factory = WorkloadFactory(sizes, device, dtype)
    yield factory.make_attention("full")
    yield factory.make_attention("packed")
    yield factory.make_attention("padded", causal=False, dropout_p=dropout_p)
    yield factory.make_linear(sizes.dim, 3 * sizes.dim)
    yield factory.make_linear(4 * sizes.dim, sizes.dim, "gelu")
    yield factory.make_add_layer_norm(dropout_p)
    yield factory.make_rotary()
    yield factory.make_block(dropout_p)
    yield factory.make_full_softmax()
    yield factory.make_full_softmax(masked=True)
    yield factory.make_sampled_loss(softmax=False, shared=False)
    yield factory.make_sampled_loss(softmax=True, shared=True)
    ranking_sizes = sizes._replace(history_count=8 * sizes.history_count, item_count=8 * sizes.item_count)
    factory = WorkloadFactory(ranking_sizes, device, dtype)
    yield factory.make_ranking(10)
    yield factory.make_ranking(None)


def _require_grad(*tensors: Tensor) -> list[Tensor]:
    return [x.requires_grad_() for x in tensors]


def _make_rotation(angles: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Rotary positions in native PyTorch, for [tokens, heads, head_dim]."""
    cos, sin = (torch.cat([x, x], 1).unsqueeze(1).to(dtype) for x in (angles.cos(), angles.sin()))

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return torch.addcmul(x * cos, torch.cat([-high, low], -1), sin)

    return rotate


def _attend_and_zero_padding(padding: Tensor, attend: WorkloadFunction, *qkv: Tensor) -> Tensor:
    return attend(*qkv).masked_fill(padding, 0)


def _attend_padded(attend: WorkloadFunction, token_indices: Tensor, shape: torch.Size, *qkv: Tensor) -> Tensor:
    padded = (
        x.new_zeros(shape.numel(), *x.shape[1:]).index_copy_(0, token_indices, x).unflatten(0, shape) for x in qkv
    )
    return attend(*(x.transpose(1, 2) for x in padded)).transpose(1, 2).flatten(0, 1).index_select(0, token_indices)


def compute_baseline_sampled_loss(
    hidden: Tensor, table: Tensor, targets: Tensor, negatives: Tensor, *, softmax: bool, sparse: bool = False
) -> Tensor:
    dtype = torch.promote_types(hidden.dtype, torch.float32)
    if len(negatives) == 1:
        vectors = F.embedding(torch.cat([targets, negatives[0]]), table, sparse=sparse)
        target_scores = (hidden * vectors[: len(hidden)]).sum(1, keepdim=True)
        negative_scores = hidden @ vectors[len(hidden) :].T
    else:
        vectors = F.embedding(torch.cat([targets[:, None], negatives], 1), table, sparse=sparse)
        # The compiler fuses the multiply and sum with the gather. Eager PyTorch is faster with a batched matmul.
        if torch.compiler.is_compiling():
            scores = (vectors * hidden[:, None]).sum(2)
        else:
            scores = (hidden[:, None] @ vectors.mT)[:, 0]
        target_scores = scores[:, :1]
        negative_scores = scores[:, 1:]
    if softmax:
        negative_scores = negative_scores.masked_fill(negatives == targets[:, None], -torch.inf)
        return -torch.cat([target_scores, negative_scores], 1).to(dtype).log_softmax(1)[:, 0].mean()
    return (F.softplus(-target_scores.to(dtype)).sum() + F.softplus(negative_scores.to(dtype)).sum()) / len(hidden)
