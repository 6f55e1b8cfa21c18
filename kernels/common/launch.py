"""Launches a Triton kernel."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
from torch import Tensor
from triton._C import libtriton
from triton.compiler import make_backend

from . import devices
from .tiles import Tiles, cdiv, get_tile_width

# Floats in the tile of a kernel that has no matmul.
_ROW_TILE_FLOATS = 2048
_PROGRAMS_PER_MULTIPROCESSOR = 8
_MIN_STEPS = 8
# A program's loads before its loop and its partial sums after it take about as long as this many steps.
_STARTUP_STEPS = 3
# From Triton 3.10, multiply-adds are no longer fused by default.
_COMPILER_OPTIONS = {"enable_fp_fusion": True}
# The last field of an argument that holds other tuples. Triton 3.6 drops their constants, such as a stride of 1,
# unless a constant of the outer tuple follows them.
TupleSentinel: TypeAlias = None


class Matrix(NamedTuple):
    pointer: Any
    row_stride: int
    column_stride: int


def to_matrix(matrix: Tensor | None) -> Matrix | None:
    return None if matrix is None else Matrix(matrix, *matrix.stride())


class _CachedKernel(NamedTuple):
    """A kernel with its compile-time arguments fixed."""

    backend: Any
    current_stream: Callable[[int | None], int]
    constants: tuple[Any, ...]  # in the order of the kernel's parameters
    variants: dict[Any, Any]  # by what Triton specialises on: the other arguments' types and alignment


_kernel_cache: dict[tuple[Any, ...], _CachedKernel] = {}
_has_direct_launch = True
_PROFILER_HOOKS = triton.knobs.runtime.launch_enter_hook
_skips_launches = ContextVar("skips_launches", default=False)


@contextmanager
def skip_launches() -> Iterator[None]:
    """Within this context, `launch` compiles its kernel and does not run it."""
    token = _skips_launches.set(True)
    try:
        yield
    finally:
        _skips_launches.reset(token)


def launch(
    kernel: Any, grid: tuple[int] | tuple[int, int], device: torch.device, *arguments: Any, **constants: Any
) -> None:
    """`kernel[grid](*arguments, **constants)` on `device`, for a grid of one or two axes.

    After the first launch it calls the compiled kernel directly, as Inductor does, in a third of the host time.
    """
    index = device.index
    if index is not None and index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, device, *arguments, **constants)
    if _skips_launches.get():
        kernel.run(*arguments, grid=grid, warmup=True, **constants, **_COMPILER_OPTIONS)
        return
    key = (kernel.fn, index, devices.get_device_info(device), *constants.items())
    cached = _kernel_cache.get(key)
    if cached is not None and not _PROFILER_HOOKS.calls:
        variant = cached.variants.get(libtriton.native_specialize_impl(cached.backend, arguments, False, True, True))
        if variant is not None:
            return variant.run(
                grid[0], grid[1] if len(grid) > 1 else 1, 1, cached.current_stream(index), variant.function,
                variant.packed_metadata, None, None, None, *arguments, *cached.constants,
            )  # fmt: skip
    variant = kernel[grid](*arguments, **constants, **_COMPILER_OPTIONS)
    # The interpreter compiles nothing.
    if variant is not None and _has_direct_launch:
        backend = make_backend(variant.metadata.target)
        stream = triton.runtime.driver.active.get_current_stream
        ordered_constants = tuple(constants[name] for name in kernel.arg_names[len(arguments) :])
        cached = _kernel_cache.setdefault(key, _CachedKernel(backend, stream, ordered_constants, {}))
        cached.variants[libtriton.native_specialize_impl(backend, arguments, False, True, True)] = variant


@cache
def get_tile_options(tiles: Tiles) -> Mapping[str, int]:
    options = {"BLOCK_M": tiles.block_m, "BLOCK_N": tiles.block_n, "num_warps": tiles.warps, "num_stages": tiles.stages}
    # Only NVIDIA's compiler has this option, and only its tiles set a limit.
    return options | ({"maxnreg": tiles.max_registers} if tiles.max_registers < 255 else {})


@cache
def get_row_tile_options(dim: int) -> Mapping[str, int]:
    """The compile-time arguments of a kernel whose programs own whole rows."""
    width = get_tile_width(dim)
    return {"DIM": dim, "BLOCK_D": width, "BLOCK_M": cdiv(_ROW_TILE_FLOATS, width), "num_warps": max(4, width // 512)}


def split_loop(programs: int, steps: int, device: torch.device) -> tuple[int, int]:
    """Split a loop of `steps` when `programs` are too few to fill the GPU. Returns (splits, steps per split)."""
    requested = _PROGRAMS_PER_MULTIPROCESSOR * devices.get_device_info(device).multiprocessors
    splits = max(1, min(requested // max(programs, 1), steps // _MIN_STEPS))
    steps_per_split = max(1, cdiv(steps, splits))
    return max(1, cdiv(steps, steps_per_split)), steps_per_split


def split_loop_by_waves(programs: int, steps: int, tiles: Tiles, device: torch.device) -> tuple[int, int]:
    """As `split_loop`, for a kernel of which 8 warps fill a multiprocessor. It avoids a nearly empty last wave."""
    multiprocessors = devices.get_device_info(device).multiprocessors
    max_splits = min(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // max(programs, 1), steps // _STARTUP_STEPS)
    return _find_fastest_split(programs, steps, max(1, max_splits), multiprocessors * max(1, 8 // tiles.warps))


@lru_cache(maxsize=1024)
def _find_fastest_split(programs: int, steps: int, max_splits: int, programs_per_wave: int) -> tuple[int, int]:
    """The finest split within 3% of the fastest, so that the GPU stays busy when many rows are ignored."""
    lengths = (max(1, cdiv(steps, count)) for count in range(max_splits, 0, -1))
    options = {cdiv(steps, length): length for length in lengths}
    costs = {n: cdiv(programs * n, programs_per_wave) * (length + _STARTUP_STEPS) for n, length in options.items()}
    min_cost = min(costs.values())
    splits = max(n for n, cost in costs.items() if cost <= 1.03 * min_cost)
    return max(1, splits), options[splits]


def probe_launch(device: torch.device) -> None:
    """Raises if Triton cannot build its driver, or compile for this GPU.

    The direct launch is private to Triton. If only that fails, all later launches use the public interface.
    """
    global _has_direct_launch
    try:
        for _ in range(2):
            launch(_empty_kernel, (1,), device, 0)
    except (AttributeError, TypeError, ValueError) as error:
        _has_direct_launch = False
        _kernel_cache.clear()
        launch(_empty_kernel, (1,), device, 0)
        reason = f"the direct launch fails under Triton {triton.__version__}: {error!r}"
        warnings.warn(f"seqrec's eager calls take more host time, because {reason}.", stacklevel=1)


@triton.jit
def _empty_kernel(unused):
    pass
