"""The layer ops, the fused block, the optimizer, and the ops that build a batch."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from seqrec.check.workloads import Workload, WorkloadFactory, WorkloadSizes
from seqrec.kernels import use_backend
from seqrec.kernels.batching.ops import choose_tokens, gather_windows, seen_bits
from seqrec.kernels.optimizer.args import AdamWState, Hyperparameters
from seqrec.kernels.optimizer.ops import apply_adamw
from seqrec.models import SASRec

from ..case import SEQREC, Case, Options, Run, assert_matches_reference
from . import onednn


def generate_cases(options: Options) -> Iterator[Case]:
    # No tiles were tuned for the last width.
    for history_count, dim in options.select_size(
        cpu=[(64, 128), (16, 50)], gpu=[(128, 128), (1024, 256), (16, 50)], tiny=[(1, 16)]
    ):
        factory = WorkloadFactory(
            WorkloadSizes(history_count, 200, dim, 2 if dim > 50 else 1, 0, 0), options.device, options.dtype
        )
        make_case = partial(make_layer_case, options, factory.sizes)
        yield make_case(partial(factory.make_linear, dim, 3 * dim), onednn_baseline=onednn.linear)
        yield make_case(
            partial(factory.make_linear, 4 * dim, dim, "gelu"),
            onednn_baseline=lambda x, *parameters: onednn.linear(F.gelu(x), *parameters),
        )
        yield make_case(partial(factory.make_add_layer_norm, 0.2), partial(factory.make_add_layer_norm, 0.0))
        yield make_case(factory.make_rotary)
    # The first shape is that of the default step on ML-1M.
    for history_count, dim in options.select_size(
        cpu=[(64, 128)], gpu=[(60, 128), (512, 128), (512, 64), (300, 96)], tiny=[(1, 16)]
    ):
        factory = WorkloadFactory(WorkloadSizes(history_count, 200, dim, 2, 0, 0), options.device, options.dtype)
        yield make_layer_case(
            options,
            factory.sizes,
            partial(factory.make_block, 0.2),
            partial(factory.make_block, 0.0),
            has_composition=True,
        )
    for item_count in options.select_size(cpu=[], gpu=[3416, 100_000], tiny=[10]):
        yield make_optimizer_case(options, item_count)
    if options.is_gpu or options.tiny:
        yield make_batching_case(options, 2 if options.tiny else 96)


def make_layer_case(
    options: Options,
    sizes: WorkloadSizes,
    make_workload: Callable[[], Workload],
    make_dropout_free_workload: Callable[[], Workload] | None = None,
    *,
    onednn_baseline: Callable | None = None,
    has_composition: bool = False,
) -> Case:
    """A workload with dropout is verified on its dropout-free variant."""
    factories: dict[str, Callable[[Workload], Callable]] = {
        SEQREC: lambda workload: workload.op,
        "PyTorch": lambda workload: workload.baseline,
    }
    if options.is_gpu or options.full:
        factories["compiled PyTorch"] = lambda workload: options.compile_function(workload.baseline)
    if has_composition and options.is_gpu:
        factories[f"{SEQREC}'s layer ops"] = lambda workload: workload.composed
    if onednn_baseline and not options.is_gpu:
        factories["PyTorch on oneDNN"] = lambda workload: onednn_baseline

    def make_run(name: str) -> Run:
        workload = make_workload()
        return partial(workload.run, factories[name](workload))

    def verify(name: str) -> None:
        workload = (make_dropout_free_workload or make_workload)()
        reference = workload._replace(inputs=[x.detach().double().requires_grad_() for x in workload.inputs])
        results = workload.run(factories[name](workload))
        for actual, expected in zip(results, reference.run(workload.baseline), strict=True):
            assert_matches_reference(actual.detach(), expected.detach(), options.dtype)

    return Case(
        make_workload().name,
        f"{sizes.token_count:,} x {sizes.dim}",
        sizes.token_count,
        "tokens",
        {name: partial(make_run, name) for name in factories},
        verify,
        graphable=True,
    )


def _make_backend_case(group: str, shape: str, work: int, unit: str, make_run: Callable[[str], Run]) -> Case:
    """Compare the default backend with the PyTorch backend. `make_run` takes a backend's name."""
    implementations = {SEQREC: partial(make_run, "auto"), "PyTorch": partial(make_run, "torch")}

    def verify(name: str) -> None:
        torch.testing.assert_close(implementations[name]()(), implementations["PyTorch"]()())

    return Case(group, shape, work, unit, implementations, verify, graphable=True)


def make_optimizer_case(options: Options, item_count: int) -> Case:
    """AdamW and the weight average on a SASRec of width 128, against torch's fused AdamW and `_foreach_lerp_`."""

    def make_run(backend: str) -> Run:
        torch.manual_seed(0)
        parameters = list(SASRec(item_count, dim=128).to(options.device).parameters())
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        state = AdamWState(parameters, None)

        @use_backend(backend)
        def run() -> torch.Tensor:
            apply_adamw(state, Hyperparameters(2e-3, 0.98, 0.05), 0.9)
            return state.flat_averages

        return run

    return _make_backend_case("AdamW and weight average", f"{item_count:,} items x 128", 1, "steps", make_run)


def make_batching_case(options: Options, window_count: int) -> Case:
    """The PyTorch backend is the native implementation of these ops, so a CPU has no separate baseline."""
    device = options.device
    lengths = torch.linspace(200, 1, window_count, device=device).long()
    users = torch.arange(window_count, device=device)
    user_starts = users * 400
    starts = user_starts + 150
    token_count = int(lengths.sum())
    events = torch.cat([torch.randperm(3416, device=device)[:400] for _ in range(window_count)])
    keys = torch.randint(2**30, (token_count,), dtype=torch.int32, device=device)

    def build_batch() -> list[torch.Tensor]:
        batch = gather_windows(events, starts, lengths, token_count, with_next=True)
        bits = seen_bits(events, user_starts, users, starts, batch.offsets, token_count, 3416, 2048)
        return [*batch[:-1], bits, *choose_tokens(keys, batch.offsets, batch.owners, 0.3)]

    def make_run(backend: str) -> Run:
        return build_batch if backend == "auto" else use_backend(backend)(build_batch)

    group = "windows, seen items and a random subset"
    return _make_backend_case(group, f"{window_count} x 200", token_count, "tokens", make_run)
