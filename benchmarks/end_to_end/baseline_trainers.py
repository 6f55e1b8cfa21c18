"""Trains the baseline model on the same windows, in the same batches, as seqrec's trainer.

Both trainers use fused AdamW and keep their data on the device. Their step may be compiled, run in bfloat16, and
replayed as a CUDA graph.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqrec.batching.windows import round_token_count
from seqrec.check.timing import capture_cuda_graph

from .adapters import Settings, Windows, plan_epoch
from .baseline_model import Attend, BaselineModel

_LOGITS_PER_CHUNK = {"cpu": 2**21, "cuda": 2**28}
_IGNORE_INDEX = -100


def _attend_sdpa(qkv: Tensor, is_valid: Tensor, causal: bool) -> Tensor:
    # Rows are padded on the right, so causal attention needs no mask.
    mask = None if causal else is_valid[:, None, None]
    # On a CPU, SDPA's backward pass is slower in bfloat16 than in float32.
    with torch.autocast("cpu", enabled=False):
        q, k, v = (qkv.float() if qkv.is_cpu else qkv).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2)


class PaddedTrainer:
    """The usual implementation: every row is padded to `max_len`. Only non-padding positions are scored."""

    def __init__(
        self, settings: Settings, item_count: int, causal: bool, windows: Windows, compiler: Callable | None
    ) -> None:
        self.settings = settings
        self.windows = windows
        self.device = torch.device(settings.device)
        self.model = BaselineModel(settings, item_count, causal).to(self.device)
        is_gpu = self.device.type == "cuda"
        if compiler:
            self.model.compile_methods(compiler)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), settings.learning_rate, fused=True, capturable=is_gpu
        )
        self.events = torch.from_numpy(windows.histories.events).to(self.device)
        self.batch = plan_epoch(windows, 0)[0].to(self.device).clone()
        self.has_static_shapes = compiler is not None or is_gpu
        self.run_step = capture_cuda_graph(self.run_eager_step) if is_gpu else self.run_eager_step

    def build_layout(self, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Attend]:
        """Return each token's event index, its age, and the attention function.

        The age is the distance from the window's last event, and is negative at padding.
        """
        positions = torch.arange(self.settings.max_len, device=self.device)
        ages = lengths.unsqueeze(1) - 1 - positions
        attend = partial(_attend_sdpa, is_valid=ages >= 0, causal=self.model.causal)
        return starts.unsqueeze(1) + positions, ages, attend

    def backpropagate_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        loss = self.model.compute_loss_sum(hidden, self.model.items.weight, targets) / (targets >= 0).sum()
        with torch.autocast(self.device.type, enabled=False):
            loss.backward()
        return loss

    def run_eager_step(self) -> Tensor:
        """Train on `self.batch`, and return the loss."""
        event_indices, ages, attend = self.build_layout(*self.batch[:2])
        is_scored = ages >= 0
        event_indices = event_indices * is_scored
        items = self.events[event_indices]
        capacity = self.windows.capacity
        if not self.model.causal:
            is_scored = is_scored & (torch.rand(is_scored.shape, device=self.device) < self.settings.mask_ratio)
            items = items.masked_fill(is_scored, self.model.items.num_embeddings - 1)
            capacity = int(1.1 * self.settings.mask_ratio * capacity) + 1
        targets = self.events[event_indices + self.model.causal].masked_fill(~is_scored, _IGNORE_INDEX).flatten()
        scored_rows = None
        if ages.dim() > 1 or not self.model.causal:
            row_count = capacity if self.has_static_shapes else round_token_count(int(is_scored.sum()))
            scored_rows = torch.nonzero_static(is_scored.flatten(), size=row_count, fill_value=-1)[:, 0]
            targets = targets[scored_rows].masked_fill(scored_rows < 0, _IGNORE_INDEX)
            scored_rows = scored_rows.clamp(min=0)
        self.optimizer.zero_grad()
        use_bfloat16 = self.settings.precision == "bfloat16"
        with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bfloat16, cache_enabled=False):
            loss = self.backpropagate_loss(self.model(items, ages.clamp(min=0), scored_rows, attend), targets)
        self.optimizer.step()
        return loss

    def train_epoch(self, epoch: int, on_step: Callable[[int, int], None] | None) -> None:
        batches = plan_epoch(self.windows, epoch).to(self.device)
        for step, batch in enumerate(batches, 1):
            self.batch.copy_(batch)
            self.run_step()
            if on_step:
                on_step(step, len(batches))


class UnpaddedTrainer(PaddedTrainer):
    """An optimized implementation: packed tokens, and the softmax in chunks.

    Attention is SDPA in length-sorted groups on a CPU, and FlashAttention-2's variable-length kernel on a GPU.
    """

    def build_layout(self, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Attend]:
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        # A multiple of 128 tokens, so that a CPU reuses its compiled matmuls.
        token_count = self.windows.capacity if self.has_static_shapes else round_token_count(int(offsets[-1]))
        tokens = torch.arange(token_count, device=self.device)
        sequence_indices = torch.searchsorted(offsets[1:-1], tokens, right=True)
        ages = offsets[sequence_indices + 1] - 1 - tokens
        if tokens.is_cpu:
            attend = self._make_grouped_attention(offsets, token_count)
        else:
            attend = self._make_varlen_attention(offsets.int(), ages >= 0)
        return starts[sequence_indices] + tokens - offsets[sequence_indices], ages, attend

    def _make_grouped_attention(self, offsets: Tensor, token_count: int) -> Attend:
        lengths, order = offsets.diff().sort(descending=True)
        group_indices = []
        group_masks = []
        inverse_indices = offsets.new_zeros(token_count)
        start = 0
        grouped_count = 0
        while start < len(lengths):
            width = int(lengths[start])
            if not width:
                break
            end = int((lengths > (width * 2 // 3 if width > 8 else 0)).sum())
            is_valid = torch.arange(width) < lengths[start:end, None]
            indices = (offsets[order[start:end], None] + torch.arange(width)) * is_valid
            inverse_indices[indices[is_valid]] = grouped_count + is_valid.flatten().nonzero()[:, 0]
            group_indices.append(indices.flatten())
            group_masks.append(is_valid)
            start = end
            grouped_count += is_valid.numel()
        gather_indices = torch.cat(group_indices)
        group_sizes = [len(indices) for indices in group_indices]

        def attend(qkv: Tensor) -> Tensor:
            groups = zip(qkv.index_select(0, gather_indices).split(group_sizes), group_masks, strict=True)
            outputs = [
                _attend_sdpa(x.unflatten(0, mask.shape), mask, self.model.causal).flatten(0, 1) for x, mask in groups
            ]
            return torch.cat(outputs).index_select(0, inverse_indices)

        return attend

    def _make_varlen_attention(self, offsets: Tensor, is_valid: Tensor) -> Attend:
        max_length = self.windows.longest
        is_valid = is_valid[:, None, None]
        flash_attention = torch.ops.aten._flash_attention_forward

        def attend(qkv: Tensor) -> Tensor:
            # The kernel leaves the padding rows unwritten, in both passes.
            q, k, v = torch.where(is_valid.unsqueeze(1), qkv, 0).unbind(1)
            output = flash_attention(q, k, v, offsets, offsets, max_length, max_length, 0.0, self.model.causal, False)
            return torch.where(is_valid, output[0], 0)

        return attend

    def backpropagate_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        weight = self.model.items.weight
        target_count = (targets >= 0).sum()
        chunk_size = max(128, _LOGITS_PER_CHUNK[self.device.type] // len(weight) // 128 * 128)
        table = weight.detach().to(getattr(torch, self.settings.precision)).requires_grad_()
        compute_total_loss = 0
        table_grad = torch.zeros_like(weight)
        hidden_grads = []
        for rows, chunk_targets in zip(hidden.detach().split(chunk_size), targets.split(chunk_size), strict=True):
            loss = self.model.compute_loss_sum(rows.requires_grad_(), table, chunk_targets) / target_count
            with torch.autocast(self.device.type, enabled=False):
                loss.backward()
            compute_total_loss = compute_total_loss + loss.detach()
            table_grad.add_(table.grad)
            table.grad = None
            hidden_grads.append(rows.grad)
        weight.grad = table_grad
        with torch.autocast(self.device.type, enabled=False):
            hidden.backward(torch.cat(hidden_grads))
        return compute_total_loss
