"""Brings Triton's interpreter closer to a GPU, and makes it faster."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from triton.language import block_type
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from seqrec.kernels.attention.triton_impl import gaps
from seqrec.kernels.common import devices, tiles


def _compute_dot(self, a, b, acc, *_):
    """numpy's float32 matmul rounds by position, as a GPU's does not. That would break ties and recomputation."""
    product = a.data.astype(np.float64) @ b.data.astype(np.float64) + acc.data
    return TensorHandle(product.astype(acc.data.dtype), acc.dtype.scalar)


def _patch_once_per_launch(patch_language):
    """The interpreter patches all of `triton.language` again at each call of a helper, which is half its time."""
    modules = set()

    def patch_once(function):
        if function.__module__ in modules:
            return None
        scope = patch_language(function)
        modules.add(function.__module__)
        # Only a kernel's own scope is restored, when its launch ends.
        restore = scope.restore
        scope.restore = lambda: (restore(), modules.clear())
        return scope

    return patch_once


def _memoize_by_type_name(function, get_key):
    """Triton's types are slow to hash and to construct, and the interpreter does both in every operation."""
    results = {}

    def call_memoized(*arguments):
        key = get_key(*arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return call_memoized


@contextmanager
def patch_interpreter():
    # An H100's tiles. The interpreter's time grows with the number of steps, so float32 uses the 16-bit ones.
    hopper_tiles = tiles.load_shipped_tiles("sm_90")
    float32_tiles = {
        key.replace("/", "_fp32/"): value for key, value in hopper_tiles.items() if int(key.split("/")[1]) <= 64
    }
    builder = interpreter.interpreter_builder
    get_np_dtype = _memoize_by_type_name(interpreter._get_np_dtype, lambda dtype: dtype.name)
    with_element = _memoize_by_type_name(block_type.with_element_ty, lambda block, scalar: (block.name, scalar.name))
    with (
        # The overflow checks end in assertions, which the interpreter skips.
        patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        patch.object(interpreter, "_get_np_dtype", get_np_dtype),
        patch.object(block_type, "with_element_ty", with_element),
        patch.object(InterpreterBuilder, "create_dot", _compute_dot),
        patch.object(interpreter, "_patch_lang", _patch_once_per_launch(interpreter._patch_lang)),
        patch.object(gaps, "_BLOCK", 512),
        patch.dict(tiles.load_tile_table(devices.get_device_info(torch.device("cpu"))), float32_tiles | hopper_tiles),
    ):
        yield
