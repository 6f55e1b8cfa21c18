"""Times candidate tile configs on this GPU, and saves the fastest for the ops to use."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from ..kernels import use_backend
from ..kernels.common import devices
from ..kernels.common.tiles import (
    Tiles,
    TileTable,
    get_tuned_tiles_path,
    load_shipped_tiles,
    load_tile_table,
    make_tile_key,
)
from ..runtime.files import write_json
from .parity import TOLERANCE, compute_max_error, compute_results
from .timing import capture_cuda_graph, measure_median_seconds
from .workloads import Workload, WorkloadFactory, WorkloadSizes

_DTYPE = torch.bfloat16
# A smaller speedup could be noise.
_MIN_SPEEDUP = 1.03
# Every config has 16 rows per warp, so that no warp duplicates another's matmul.
_SHORT_TILES = (Tiles(32, 32, 2, 2), Tiles(64, 32, 4, 2, 128), Tiles(64, 64, 4, 2))
_MEDIUM_TILES = (Tiles(64, 32, 4, 3, 128), Tiles(64, 32, 4, 2, 168), Tiles(64, 64, 4, 2, 168), Tiles(64, 64, 4, 2))
_LONG_TILES = (Tiles(64, 64, 4, 3, 168), Tiles(64, 64, 4, 3), Tiles(128, 32, 8, 3), Tiles(128, 64, 8, 3))
_LOSS_TILES = (Tiles(64, 64, 4, 3, 168), Tiles(64, 128, 4, 2, 168), Tiles(128, 64, 8, 3), Tiles(128, 128, 8, 3))
_LINEAR_TILES = (Tiles(64, 64, 4, 3), Tiles(64, 128, 4, 2), Tiles(128, 64, 8, 2))
_BLOCK_TILES = (Tiles(32, 32, 2, 2), Tiles(64, 32, 4, 3), Tiles(64, 64, 4, 2))
_WEIGHT_GRAD_TILES = (Tiles(64, 64, 4, 3), Tiles(64, 128, 4, 3), Tiles(128, 128, 8, 3))
_SCAN_TILES = (Tiles(64, 64, 4, 2), Tiles(128, 32, 8, 2), Tiles(128, 64, 8, 2))


class TuningTrial(NamedTuple):
    """The tile table keys that one workload uses, and the candidate configs for them."""

    keys: list[str]
    candidates: tuple[Tiles, ...]
    make_timed_workload: Callable[[], Workload]
    make_largest_workload: Callable[[], Workload]  # uses the most shared memory. A saved config must run it too


class TuningResult(NamedTuple):
    key: str
    tiles: Tiles
    speedup: float  # of the whole call, over the shipped tiles


def generate_trials(device: torch.device) -> Iterator[TuningTrial]:
    """Yield trials at the widths that the default models use."""

    def make_factory(history_count: int, max_length: int, dim: int, item_count: int = 12_101) -> WorkloadFactory:
        return WorkloadFactory(WorkloadSizes(history_count, max_length, dim, 2, item_count, 0), device, _DTYPE)

    for length_class, candidates, history_count, max_length, head_dims in (
        ("short", _SHORT_TILES, 1024, 20, (32, 64)),
        ("medium", _MEDIUM_TILES, 128, 256, (32, 64)),
        ("long", _LONG_TILES, 32, 2048, (64,)),
    ):
        for head_dim in head_dims:
            attention = make_factory(history_count, max_length, 2 * head_dim).make_attention
            kernel_names = [f"attention_{name}_{length_class}" for name in ("fwd", "dq", "dkdv")]
            keys = [make_tile_key(kernel, head_dim, _DTYPE) for kernel in kernel_names]
            layout = "packed" if length_class == "long" else "padded"
            make_largest = partial(attention, layout, causal=False, dropout_p=0.2)
            yield TuningTrial(keys, candidates, partial(attention, "packed"), make_largest)
    for dim in (64, 128):
        loss = make_factory(128, 200, dim).make_full_softmax
        ranking = make_factory(1024, 50, dim, 100_000).make_ranking
        keys = [make_tile_key(kernel, dim, _DTYPE) for kernel in ("loss_fwd", "loss_bwd")]
        yield TuningTrial(keys, _LOSS_TILES, loss, partial(loss, masked=True))
        for kernel, k in (("screen", 10), ("scan", None)):
            keys = [make_tile_key(kernel, dim, torch.float32)]
            yield TuningTrial(keys, _SCAN_TILES, partial(ranking, k), partial(ranking, k))
        block = partial(make_factory(64, 200, dim).make_block, 0.2)
        keys = [make_tile_key(kernel, dim, _DTYPE) for kernel in ("block_fwd", "block_bwd")]
        yield TuningTrial(keys, _BLOCK_TILES, block, block)
        yield TuningTrial([make_tile_key("block_weight_grads", dim, _DTYPE)], _WEIGHT_GRAD_TILES, block, block)
    linear = make_factory(128, 200, 128).make_linear
    keys = [make_tile_key(x, 128, _DTYPE) for x in ("linear_fwd", "linear_bwd")]
    yield TuningTrial(keys, _LINEAR_TILES, partial(linear, 128, 384), partial(linear, 512, 128, "gelu", torch.float32))


def tune_tiles(device: torch.device) -> Iterator[TuningResult]:
    """Yield the result for each key, after saving the configs tuned so far."""
    device_info = devices.get_device_info(device)
    table = load_tile_table(device_info)
    shipped = load_shipped_tiles(device_info.architecture)
    tuned_tiles = {}
    table |= shipped
    for trial in generate_trials(device):
        for result in _tune_trial(trial, table):
            if result.tiles != shipped[result.key]:
                tuned_tiles[result.key] = result.tiles
            write_json(get_tuned_tiles_path(device_info), tuned_tiles)
            yield result


def _tune_trial(trial: TuningTrial, table: TileTable) -> Iterator[TuningResult]:
    timed_workload = trial.make_timed_workload()
    largest_workload = trial.make_largest_workload()
    is_correct = _make_checker(timed_workload)
    is_largest_correct = _make_checker(largest_workload)
    _precompile_candidates(trial, timed_workload, table)
    for key in trial.keys:
        shipped = table[key]
        seconds = {}
        for tiles in dict.fromkeys((shipped, *trial.candidates)):
            table[key] = tiles
            seconds[tiles] = _measure_seconds(timed_workload) if is_correct() else float("inf")
        for tiles in sorted(seconds, key=seconds.__getitem__):
            table[key] = tiles
            if seconds[tiles] * _MIN_SPEEDUP < seconds[shipped] and is_largest_correct():
                yield TuningResult(key, tiles, seconds[shipped] / seconds[tiles])
                break
        else:
            table[key] = shipped
            yield TuningResult(key, shipped, 1.0)


def _precompile_candidates(trial: TuningTrial, workload: Workload, table: TileTable) -> None:
    from ..kernels.common.precompile import precompile_kernels

    shipped = {key: table[key] for key in trial.keys}

    def run_with_tiles(entries: TileTable) -> None:
        table.update(entries)
        with use_backend("triton"):
            workload.run(workload.op)

    # The shipped configs come last, which restores the table.
    choices = [*(dict.fromkeys(trial.keys, tiles) for tiles in trial.candidates), shipped]
    precompile_kernels(partial(run_with_tiles, entries) for entries in choices)


def _make_checker(workload: Workload) -> Callable[[], bool]:
    expected = compute_results("torch", workload, workload.op)

    def is_correct() -> bool:
        try:
            return compute_max_error(workload, "triton", expected) < TOLERANCE[_DTYPE]
        except Exception:  # the config does not fit or compile. Triton's errors have no common base class
            return False

    return is_correct


def _measure_seconds(workload: Workload) -> float:
    with use_backend("triton"):
        replay = capture_cuda_graph(partial(workload.run, workload.op))
        return measure_median_seconds(replay, workload.inputs[0].device, min_seconds=0.05, calls_per_round=10)
