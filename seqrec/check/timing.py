"""Times a call on its device."""

import statistics
import time
from collections.abc import Callable

import torch

_MIN_ROUND_COUNT = 3


def measure_median_seconds(
    function: Callable[[], object], device: torch.device, *, min_seconds: float, calls_per_round: int = 1
) -> float:
    """Return the median time of one call, over rounds that total at least `min_seconds` after a warm-up round."""
    round_seconds: list[float] = []
    while len(round_seconds) <= _MIN_ROUND_COUNT or sum(round_seconds[1:]) < min_seconds:
        start_time = time.perf_counter()
        for _ in range(calls_per_round):
            function()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        round_seconds.append(time.perf_counter() - start_time)
    return statistics.median(round_seconds[1:]) / calls_per_round


def capture_cuda_graph(function: Callable[[], object]) -> Callable[[], None]:
    """Capture `function` and return its replay, which excludes host time."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            function()
    with torch.cuda.graph(graph, stream=stream):
        function()

    # The graph reads tensors that only `function` keeps alive.
    def replay(_keep_alive: Callable[[], object] = function) -> None:
        graph.replay()

    return replay
