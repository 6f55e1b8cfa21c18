"""Counts the launches that a GPU would make in one training step. Needs no GPU.

python -m benchmarks.tools.step_launches [MODEL DATASET [BACKEND [VARIANT]]]
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqrec.kernels.attention import groups
from seqrec.kernels.losses import torch_impl

from ..end_to_end.adapters import make_trainer, plan_epoch, resolve_default_settings
from ..end_to_end.logs import ITEM_COUNTS, USER_COUNTS, generate_log
from .machine_code import compile_only

_ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}
_OPS_WITHOUT_LAUNCH = {
    "_unsafe_view",
    "_local_scalar_dense",
    "_record_function_enter_new",
    "_record_function_exit",
    "promote_types",
}
# Ops that take more than one launch on a GPU: they fill or copy their result first, or make several passes.
# index_add is not one: autograd calls it in place, unless a dispatch mode such as _LaunchCounter is active.
_LAUNCHES_PER_OP = {
    "index_copy": 2, "index_put": 2, "constant_pad_nd": 2, "cumsum": 2, "select_backward": 2,
    "slice_backward": 2, "native_layer_norm_backward": 2, "sort": 8, "topk": 8, "embedding_dense_backward": 10,
}  # fmt: skip
# Tensors that fit in one launch of a multi-tensor op.
_TENSORS_PER_LAUNCH = {"_fused_adamw_": 36, "_foreach_lerp_": 64, "_foreach_add_": 64}


class _LaunchCounter(TorchDispatchMode):
    """Counts torch's launches by name, including those inside seqrec's ops."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "seqrec":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **(kwargs or {}))
        with self:
            result = op.decompose(*args, **(kwargs or {}))
        if result is not NotImplemented:
            return result
        result = op(*args, **(kwargs or {}))
        if name in _ALLOCATIONS:
            # No kernel will fill it, and it may be used as indices.
            return result.zero_()
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if name in _TENSORS_PER_LAUNCH:
            self.launches[name] += -(-len(args[0]) // _TENSORS_PER_LAUNCH[name])
        elif not op.is_view and name not in _OPS_WITHOUT_LAUNCH and any(x.numel() for x in tensors):
            self.launches[name] += _LAUNCHES_PER_OP.get(name, 1)
        return result


@contextmanager
def _emulate_torch_backend_on_gpu() -> Iterator[list[Any]]:
    """Give the PyTorch backend its GPU branches and block sizes. Yields its Triton launches, which are none."""
    with ExitStack() as patches:
        patches.enter_context(patch.object(torch.Tensor, "is_cpu", False))
        for sizes in (groups._BLOCK, groups._GROUP_COST, torch_impl._BYTES_PER_CHUNK):
            patches.enter_context(patch.dict(sizes, clear=True))
        yield []


def count_step_launches(model: str, dataset: str, backend: str = "triton", variant: str = "") -> Counter[str]:
    """Return the launches of a step on an H100, with default settings on a log shaped like "ml-1m" or "beauty".

    The variant "timed" gives the events times, and "rows" a catalogue so large that its update is row-wise.
    """
    item_count = 10**6 if variant == "rows" else ITEM_COUNTS[dataset]
    log = generate_log(dataset, USER_COUNTS[dataset], item_count, max_length=2000)
    if variant == "timed":
        log = replace(log, times=np.arange(log.num_events) * 60)
    settings = resolve_default_settings(model, log, device="cpu", precision="bfloat16")
    emulate_gpu = partial(compile_only, "sm_90") if backend == "triton" else _emulate_torch_backend_on_gpu
    with emulate_gpu():
        trainer = make_trainer(model, settings, log)
    # Only the second step counts: the first also creates what later steps reuse.
    for batch in plan_epoch(trainer.windows, 0)[[1, 0]]:
        with emulate_gpu() as triton_launches, _LaunchCounter() as counter:
            trainer.step(batch, trainer.windows.capacity)
    return counter.launches + Counter(f"Triton {launch.name}" for launch in triton_launches if all(launch.grid))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sasrec")
    parser.add_argument("dataset", nargs="?", default="ml-1m", choices=list(USER_COUNTS))
    parser.add_argument("backend", nargs="?", default="triton", choices=["triton", "torch"])
    parser.add_argument("variant", nargs="?", default="", choices=["", "timed", "rows"])
    launches = count_step_launches(**vars(parser.parse_args()))
    print(launches.total(), "launches:", ", ".join(f"{count} {name}" for name, count in launches.most_common()))


if __name__ == "__main__":
    main()
