"""The exponential moving average of the weights. The optimizer's kernel updates it in each step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class WeightAverage:
    """`sums` start at 0, so they are divided by their total weight, as in Adam's bias correction."""

    def __init__(self, parameters: Mapping[str, Tensor], sums: list[Tensor], decay: float) -> None:
        self.parameters = parameters
        self.sums = dict(zip(parameters, sums, strict=True))
        self.decay = decay
        self.step_count = 0

    def truncate(self, max_steps: int) -> None:
        """Reweight the average as if it held at most `max_steps`. Early weights would delay it by two epochs."""
        if max_steps < self.step_count:
            factor = (1 - self.decay**max_steps) / (1 - self.decay**self.step_count)
            torch._foreach_mul_(list(self.sums.values()), factor)
            self.step_count = max_steps

    def copy_to_parameters(self) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(self.sums[name] / (1 - self.decay**self.step_count))

    @contextmanager
    def use_as_parameters(self) -> Iterator[None]:
        originals = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        try:
            self.copy_to_parameters()
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.detach().copy_(originals[name])
