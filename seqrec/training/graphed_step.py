"""The step as one CUDA graph."""

import torch
from torch import Tensor

from .step import TrainingStep


class GraphedStep:
    """Runs the first steps eagerly, which compiles the kernels, and then replays a captured graph."""

    _EAGER_STEPS = 3

    def __init__(self, step: TrainingStep) -> None:
        self.step = step
        self.call_count = 0
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()

    def __call__(self, windows: Tensor, tokens: int) -> None:
        """`tokens` must be the same in every call."""
        self.call_count += 1
        if self.call_count <= self._EAGER_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.step(windows, tokens)
            torch.cuda.current_stream().wait_stream(self.stream)
            return
        if self.call_count == self._EAGER_STEPS + 1:
            self.windows = torch.empty_like(windows)
            # NCCL's watchdog thread keeps querying events, which the default mode forbids during a capture.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.step(self.windows, tokens)
        self.windows.copy_(windows)
        self.graph.replay()

    def release(self) -> None:
        """A graph that holds NCCL's calls makes `destroy_process_group` hang, and a traceback would keep it alive."""
        self.graph.reset()
