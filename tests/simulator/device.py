"""Makes the ops treat CPU tensors as being on a simulated GPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from seqrec.kernels.common import backend, devices

from .driver import Launch, use_simulated_driver

_TRUE = torch.tensor(True)


@contextmanager
def simulate_device(architecture: str, *, run: bool = True) -> Iterator[list[Launch]]:
    """Within this context, the Triton backend takes CPU tensors and runs the kernels as compiled for `architecture`.

    Yields the list of launches. With `run=False` the kernels are compiled and recorded but not executed, and the host
    code takes the branches that it would on a GPU.
    """
    device_info = devices.DeviceInfo(architecture, architecture, 132)
    real_assert = torch._assert_async
    with ExitStack() as stack:
        stack.enter_context(patch.object(backend, "find_device_unavailable_reason", lambda device: None))
        stack.enter_context(patch.object(devices, "get_device_info", lambda device: device_info))
        if not run:
            stack.enter_context(patch.object(torch.Tensor, "is_cpu", False, create=True))
            stack.enter_context(patch.object(torch.Tensor, "is_cuda", True, create=True))
            stack.enter_context(patch.object(torch, "_assert_async", lambda _, message: real_assert(_TRUE, message)))
        yield stack.enter_context(use_simulated_driver(architecture, run=run))
