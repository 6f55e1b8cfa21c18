"""The properties of the GPU that the kernels depend on."""

from functools import cache
from typing import NamedTuple

import torch


class DeviceInfo(NamedTuple):
    name: str
    architecture: str  # sm_90, gfx942, or cpu under the interpreter
    multiprocessors: int


@cache
def get_device_info(device: torch.device) -> DeviceInfo:
    if device.type != "cuda":
        return DeviceInfo("cpu", "cpu", 2)
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return DeviceInfo(gpu.name, architecture, gpu.multi_processor_count)


def has_tf32(device: torch.device) -> bool:
    return get_device_info(device).architecture.startswith("sm_")


def choose_dot_precision(dtype: torch.dtype, device: torch.device, *, split: bool = False) -> str:
    """The `input_precision` of `tl.dot` for matrices of `dtype`.

    Only float32 has a choice. With `split`, each number becomes three bfloat16 numbers, which hold all its 24 bits,
    and the tensor cores sum the six significant products.
    """
    if dtype != torch.float32:
        return "ieee"
    if has_tf32(device) and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "bf16x6" if split and get_device_info(device).architecture != "cpu" else "ieee"
