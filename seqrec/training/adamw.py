"""AdamW on the dense parameters, with the moving average of their weights."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..config.settings import Settings
from ..kernels.common.weight_copies import use_weight_copies
from ..kernels.optimizer.args import AdamWState, Hyperparameters
from ..kernels.optimizer.ops import apply_adamw
from .weight_average import WeightAverage


def get_hyperparameters(settings: Settings) -> Hyperparameters:
    return Hyperparameters(settings.learning_rate, settings.beta2, settings.weight_decay)


class AdamW:
    """Decays matrices and tables only. A parameter without a gradient is left as it is.

    With `copy_dtype`, each step also writes a copy of the weights in that dtype, for the next step's matmuls.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], settings: Settings, average_decay: float, copy_dtype: torch.dtype | None
    ) -> None:
        self.hyperparameters = get_hyperparameters(settings)
        self.buffers = buffers = AdamWState(list(parameters.values()), copy_dtype)
        self.average = WeightAverage(parameters, buffers.averages, average_decay)
        self.state = {
            f"{key}/{name}": tensor
            for key, tensors in (("exp_avg", buffers.means), ("exp_avg_sq", buffers.squares), ("step", buffers.steps))
            for name, tensor in zip(parameters, tensors, strict=True)
        }

    def zero_grad(self) -> None:
        for parameter in self.buffers.parameters:
            parameter.grad = None

    def use_copies(self) -> AbstractContextManager[None]:
        return use_weight_copies(zip(self.buffers.parameters, self.buffers.copies, strict=False))

    def step(self) -> None:
        apply_adamw(self.buffers, self.hyperparameters, self.average.decay)
