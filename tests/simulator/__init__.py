"""Runs the kernels as compiled for a GPU architecture, on CPU tensors, in numpy.

Triton's interpreter runs a kernel's Python source. This runs its PTX: bfloat16, the architecture's tiles, tensor cores,
asynchronous copies, fused multiply-adds and atomics. It raises `KernelError` on an invalid address, a race, or a grid
too large to launch. Uninitialized memory and registers read as NaN. `UnsupportedInstructionError` names an instruction
that is not implemented: most take one line in `scalar.py`.
"""

from .device import simulate_device as simulate_device
from .driver import Launch as Launch
from .driver import use_simulated_driver as use_simulated_driver
from .memory import KernelError as KernelError
from .program import UnsupportedInstructionError as UnsupportedInstructionError
