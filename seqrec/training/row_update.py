"""Updates of only those rows of the item table that a step used."""

from dataclasses import replace

import torch
from torch import Tensor

from ..batching.batch import TableRows
from ..config.settings import Settings
from ..errors import SeqrecError
from ..kernels.optimizer.ops import apply_row_update
from ..models import Task
from ..runtime.processes import ProcessGroup
from .adamw import get_hyperparameters


class RowUpdate:
    """AdamW without momentum, with one second moment per row. A row's step count advances only when it is used.

    A new row's moment has no bias correction. Its step n is therefore 1 / sqrt(1 - beta2 ** n) times the learning rate,
    much as in AdaGrad, which gives a rare item the long steps that dense AdamW's momentum would add up to.
    """

    def __init__(self, table: Tensor, settings: Settings, processes: ProcessGroup) -> None:
        self.parameter = table
        self.table = table.detach()
        self.processes = processes
        self.hyperparameters = get_hyperparameters(settings)._replace(
            learning_rate=settings.learning_rate * settings.row_rate_factor
        )
        self.second_moments = table.new_tensor([0.0, 1.0]).repeat(len(table), 1)

    def enable_bias_correction(self, items: Tensor) -> None:
        """Correct the bias of these rows' moments, so that their first steps do not undo what they have learned."""
        self.second_moments[items, 1] = 0

    def gather_rows(self, task: Task) -> Task:
        """Return the task with a small table of the rows that any process uses.

        Their ids are sorted but not deduplicated, which would need a host synchronization.
        """
        assert task.negatives is not None
        used = torch.cat([task.batch.items, task.targets.clamp(min=0), task.negatives.flatten()])
        ids = self.processes.all_gather(used).sort().values
        rows = TableRows(ids, self.table.index_select(0, ids).requires_grad_(), task.batch.items)
        return replace(task, batch=task.batch._replace(table_rows=rows))

    def step(self, used_rows: TableRows) -> None:
        """Duplicate rows and padding have a zero gradient, and are skipped."""
        grad = used_rows.table.grad
        if grad is None or self.parameter.grad is not None:
            raise SeqrecError(
                "update 'rows' cannot train this model: it reads the item table other than through embed and "
                "item_loss. Set row_updates = False in its class."
            )
        apply_row_update(self.table, self.second_moments, used_rows.ids, grad, self.hyperparameters)
