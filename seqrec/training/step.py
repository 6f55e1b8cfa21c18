"""One optimizer step, from a batch's windows to new weights, without a host synchronization."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..batching.negatives import UniformSampler
from ..batching.source import BatchSource
from ..config.settings import Settings
from ..kernels.common.backend import runs_on_triton
from ..models import SequenceModel, Task, Term, get_class_path
from ..runtime.processes import ProcessGroup
from .adamw import AdamW
from .row_update import RowUpdate


class _LossTotals(NamedTuple):
    """Running totals of each loss term."""

    names: list[str]
    weights: Tensor
    sums: Tensor
    counts: Tensor


class TrainingStep:
    def __init__(
        self,
        model: SequenceModel,
        settings: Settings,
        source: BatchSource,
        sampler: UniformSampler,
        processes: ProcessGroup,
        average_decay: float,
    ) -> None:
        self.model = model
        self.source = source
        self.sampler = sampler
        self.processes = processes
        self.uses_bfloat16 = settings.precision == "bfloat16"
        self.row_update = RowUpdate(model.items, settings, processes) if settings.update == "rows" else None
        self.dense_parameters = {
            name: p
            for name, p in model.named_parameters()
            if p.requires_grad and not (self.row_update and p is model.items)
        }
        # A custom model might write to a weight's `.data`, which would leave its copy stale without a trace.
        has_copies = (
            self.uses_bfloat16
            and get_class_path(type(model)) is None
            and runs_on_triton(model.items.device, torch.bfloat16)
        )
        self.optimizer = AdamW(self.dense_parameters, settings, average_decay, torch.bfloat16 if has_copies else None)
        self.losses: Callable[[Task], dict[str, Term]] = model.losses
        if settings.compile:
            # Not fullgraph, which refuses some layers, such as nn.GRU.
            self.losses = torch.compile(model.losses)
        self._totals: _LossTotals | None = None

    def __call__(self, windows: Tensor, tokens: int) -> None:
        """`windows` is [3, batch_size]: this process's part of one step of `Windows.make_epoch_batches`."""
        task = self.make_task(windows, tokens)
        self.backward(task)
        if self.row_update and task.batch.table_rows:
            self.row_update.step(task.batch.table_rows)
        self.optimizer.step()

    def make_task(self, windows: Tensor, tokens: int) -> Task:
        task = self.model.draw(self.source.gather_batch(windows, tokens), self.sampler)
        return self.row_update.gather_rows(task) if self.row_update else task

    @contextmanager
    def use_precision(self) -> Iterator[None]:
        device_type = self.model.items.device.type
        # A CUDA graph cannot hold autocast's cache of weights.
        autocast = torch.autocast(device_type, torch.bfloat16, enabled=self.uses_bfloat16, cache_enabled=False)
        with autocast, self.optimizer.use_copies():
            yield

    def backward(self, task: Task) -> None:
        """Compute the gradients of the mean loss over all processes' rows."""
        self.optimizer.zero_grad()
        with self.use_precision():
            terms = self.losses(task)
        means = _stack_scalars([x.mean for x in terms.values()])
        counts = _stack_scalars([x.rows for x in terms.values()])
        if self._totals is None:
            self._totals = _LossTotals(
                list(terms), means.new_tensor([x.weight for x in terms.values()]), *means.new_zeros(2, len(terms))
            )
        weights = self._totals.weights
        if self.processes.world_size > 1:
            weights = weights * counts / self.processes.all_reduce_(counts.clone()).clamp(min=1)
        means.backward(weights)
        rows = () if task.batch.table_rows is None else (task.batch.table_rows.table,)
        self.processes.all_reduce_coalesced_(
            [p.grad for p in (*self.dense_parameters.values(), *rows) if p.grad is not None]
        )
        self._totals.sums.addcmul_(means.detach(), counts)
        self._totals.counts.add_(counts)

    def pop_losses(self) -> dict[str, float]:
        """Return the mean loss since the last call, and its terms if it has several. This waits for the device."""
        assert self._totals is not None
        names, weights, sums, counts = self._totals
        means = self.processes.all_reduce_(sums) / self.processes.all_reduce_(counts).clamp(min=1)
        torch._foreach_zero_([sums, counts])
        term_means = {f"{name}_loss": mean for name, mean in zip(names, means.tolist(), strict=True)}
        return {"loss": float(weights.dot(means))} | (term_means if len(term_means) > 1 else {})

    def state_dict(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        state |= {f"average/{name}": tensor for name, tensor in self.optimizer.average.sums.items()}
        state |= self.optimizer.state
        return state | ({"row_moments": self.row_update.second_moments} if self.row_update else {})

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(saved[name])
        self.optimizer.buffers.synchronize()


def _stack_scalars(scalars: list[Tensor]) -> Tensor:
    """A single scalar gives a view, which saves a launch."""
    return scalars[0].unsqueeze(0) if len(scalars) == 1 else torch.stack(scalars)
