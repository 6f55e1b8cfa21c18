"""A Triton driver for a simulated GPU. The host code and the compiler are the real ones."""

import atexit
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from .machine import Threads
from .memory import GlobalMemory, KernelError
from .program import Program, get_bit_width, parse_ptx

# The maximum shared memory of one program.
SHARED_BYTES = {
    name: size * 1024
    for name, size in {
        "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx90a": 64, "gfx942": 64,
    }.items()
}  # fmt: skip
_THREADS_PER_BATCH = 4096


class Launch(NamedTuple):
    kernel: Any  # Triton's CompiledKernel
    grid: tuple[int, int, int]

    @property
    def name(self) -> str:
        return self.kernel.name.strip("_").removesuffix("_kernel")

    @property
    def constants(self) -> dict[str, Any]:
        source = self.kernel.src
        return {source.fn.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}


def _flatten_arguments(signature, arguments) -> Iterator:
    for ptx_type, argument in zip(signature, arguments, strict=True):
        if isinstance(ptx_type, tuple):
            yield from _flatten_arguments(ptx_type, argument)
        elif ptx_type != "constexpr":
            yield argument


def _encode_argument(argument, ptx_type: str) -> np.ndarray:
    if ptx_type[0] == "f":
        return np.array([[argument]], f"float{get_bit_width(ptx_type)}").view(f"uint{get_bit_width(ptx_type)}")
    number = argument.data_ptr() if isinstance(argument, torch.Tensor) else int(argument)
    return np.array([[number % 2 ** get_bit_width(ptx_type)]], f"uint{get_bit_width(ptx_type)}")


_parse_cached = cache(parse_ptx)


def _simulate_launch(program: Program, launch: Launch, arguments: tuple) -> None:
    metadata = launch.kernel.metadata
    count = math.prod(launch.grid)
    if launch.grid[0] >= 2**31 or max(launch.grid[1:]) > 65535:
        raise KernelError(f"the grid {launch.grid} of {program.name} is too large to launch")
    # Triton ends every signature with two scratch pointers.
    values = [*_flatten_arguments(launch.kernel.src.signature.values(), arguments), 0, 0]
    parameters = {
        name: _encode_argument(value, ptx_type)
        for (name, ptx_type), value in zip(program.parameters, values, strict=True)
    }
    memory = GlobalMemory([x for x in values if isinstance(x, torch.Tensor)])
    size = 32 * metadata.num_warps
    blocks = np.random.default_rng(0).permutation(count)  # a GPU guarantees no order
    with np.errstate(all="ignore"):
        for batch in np.array_split(blocks, math.ceil(count * size / _THREADS_PER_BATCH)) if count else ():
            Threads(program, parameters, memory, launch.grid, batch, size, metadata.shared).run()


class _SimulatedDriver:
    def __init__(self, architecture: str, run: bool, edit_ptx: Callable[[str], str]) -> None:
        self.architecture = architecture
        self.run = run
        self.edit_ptx = edit_ptx
        self.launches = []
        self.device = -1 - list(SHARED_BYTES).index(architecture)  # Triton keeps compiled kernels by device
        self.utils = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": SHARED_BYTES[architecture]})

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        if self.architecture.startswith("sm_"):
            return GPUTarget("cuda", int(self.architecture[3:]), 32)
        return GPUTarget("hip", self.architecture, 64)

    def launcher_cls(self, source, metadata) -> Callable[..., None]:
        return _launch_kernel


def _launch_kernel(x, y, z, stream, kernel, packed, launch_metadata, enter, leave, *arguments) -> None:
    driver = triton.runtime.driver.active
    launch = Launch(kernel, (x, y, z))
    if driver.run:
        _simulate_launch(_parse_cached(driver.edit_ptx(kernel.asm["ptx"])), launch, arguments)
    driver.launches.append(launch)


@contextmanager
def use_simulated_driver(
    architecture: str, *, run: bool = True, edit_ptx: Callable[[str], str] = str
) -> Iterator[list[Launch]]:
    """Within this context, Triton compiles for `architecture`. Yields the list of launches, which run only if `run`.

    `edit_ptx` transforms a kernel's PTX before it runs.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError(f"cannot compile for {architecture} with TRITON_INTERPRET=1: unset it")
    driver = _SimulatedDriver(architecture, run, edit_ptx)
    load = triton.compiler.CompiledKernel._init_handles

    def load_kernel(kernel) -> None:
        if kernel.module is None:
            driver.utils.load_binary = lambda *_: (object(), kernel, 0, 0, 1024)
            load(kernel)
            atexit.register(setattr, kernel, "module", None)  # or Triton would ask a real driver to unload it

    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.compiler.CompiledKernel, "_init_handles", load_kernel),
    ):
        yield driver.launches
