"""Training steps and epochs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count, product

import numpy as np
import torch

from seqrec import Interactions
from seqrec.data.filters import select_users

from ..case import SEQREC, Case, Measurement, Options, Run
from .adapters import Settings, make_settings, make_trainer, time_training_to_ndcg
from .baseline_trainers import PaddedTrainer, UnpaddedTrainer
from .logs import ITEM_COUNTS, generate_log, load_log
from .rectools_baseline import RECTOOLS, time_rectools

SEQREC_COMPILED = f"{SEQREC}, compiled"
UNPADDED = "unpadded PyTorch"
UNPADDED_COMPILED = "unpadded PyTorch, compiled"
PADDED = "padded PyTorch"
_WARMUP_STEP_COUNT = 5


class _StopEpochError(Exception):
    pass


class EpochRun:
    """A run that trains one more epoch on each call. The constructor warms it up."""

    def __init__(self, train_epoch: Callable[[int, Callable[[int, int], None] | None], object]) -> None:
        self.train_epoch = train_epoch
        self.epoch_numbers = count(1)
        self.uses_cuda_graph = torch.cuda.is_available()
        self.run_first_steps()

    def __call__(self) -> None:
        self.train_epoch(next(self.epoch_numbers), None)

    def run_first_steps(self) -> None:
        """Train a few steps, to warm up or to measure memory."""

        def stop_after_warmup(step: int, step_count: int) -> None:
            if step == _WARMUP_STEP_COUNT:
                raise _StopEpochError

        with suppress(_StopEpochError):
            self.train_epoch(0, stop_after_warmup)


def generate_cases(options: Options) -> Iterator[Case]:
    batch_size_by_length = options.select_size(
        cpu={50: 128, 200: 32, 512: 16, 2048: 8, 4096: 4},
        gpu={50: 512, 200: 128, 512: 128, 2048: 64, 4096: 32},
        tiny={50: 2},
    )
    for length, batch_size in batch_size_by_length.items():
        dataset = "beauty" if length == 50 else "ml-1m"
        log = _generate_three_batches(options, dataset, batch_size, length)
        yield make_training_case(options, "SASRec, three steps", "sasrec", dataset, log, length, batch_size)
    yield from generate_default_size_cases(options)
    yield make_cadirec_case(options)
    if not (options.full or options.tiny):
        return
    yield make_catalogue_case(options)
    yield from generate_epoch_cases(options)
    if options.ml1m and options.is_gpu:
        implementations = {SEQREC: lambda: partial(measure_time_to_accuracy, options)}
        yield Case("ML-1M to NDCG@10 .20", "defaults", 1, "runs", implementations, rounds=1)


def _generate_three_batches(options: Options, dataset: str, batch_size: int, length: int) -> Interactions:
    return generate_log(dataset, 3 * batch_size, 50 if options.tiny else ITEM_COUNTS[dataset], length + 1)


def _make_seqrec_run(model: str, settings: Settings, log: Interactions) -> EpochRun:
    return EpochRun(make_trainer(model, settings, log).train_epoch)


def make_training_case(
    options: Options,
    group: str,
    model: str,
    dataset: str,
    log: Interactions,
    length: int,
    batch_size: int,
    *,
    baselines: Sequence[str] = (),
    rounds: int | None = None,
    **overrides: object,
) -> Case:
    """An epoch over `log`. By default the baselines are the unpadded and the padded one, and on a GPU the compiled."""
    settings = make_settings(options, model, log, max_len=length, batch_size=batch_size, **overrides)
    causal = model == "sasrec"

    def make_baseline_run(trainer_class: type[PaddedTrainer], compiler: Callable | None) -> Run:
        windows = make_trainer(model, settings, log).windows
        return EpochRun(trainer_class(settings, log.num_items, causal, windows, compiler).train_epoch)

    factories: dict[str, Callable[[], Run]] = {
        SEQREC: partial(_make_seqrec_run, model, settings, log),
        SEQREC_COMPILED: partial(_make_seqrec_run, model, replace(settings, compile=True), log),
        UNPADDED: partial(make_baseline_run, UnpaddedTrainer, None),
        UNPADDED_COMPILED: partial(make_baseline_run, UnpaddedTrainer, options.compile_function),
        PADDED: partial(make_baseline_run, PaddedTrainer, None),
        RECTOOLS: lambda: partial(time_rectools, options, "epoch", model, log, settings),
    }
    default_baselines = (UNPADDED, PADDED, UNPADDED_COMPILED) if options.is_gpu else (UNPADDED, PADDED)
    implementations = {name: factories[name] for name in (SEQREC, *(baselines or default_baselines))}
    input_lengths = log.lengths - causal
    if settings.windows == "newest":
        input_lengths = np.minimum(input_lengths, length)
    shape = f"{batch_size} x {length} ({dataset}), {settings.precision}"
    return Case(group, shape, int(input_lengths.sum()), "tokens", implementations, rounds=rounds)


def generate_epoch_cases(options: Options) -> Iterator[Case]:
    """On a CPU, the slow baselines get a quarter of the users, and RecTools only two cases."""
    for (model, title), (dataset, length) in product(
        (("sasrec", "SASRec"), ("bert4rec", "BERT4Rec")), (("ml-1m", 200), ("ml-1m", 512), ("beauty", 50))
    ):
        with_rectools = options.rectools_python and (options.is_gpu or (model, dataset) == ("sasrec", "ml-1m"))
        slow_baselines = (PADDED, RECTOOLS) if with_rectools else (PADDED,)
        baselines = (UNPADDED, UNPADDED_COMPILED, *((SEQREC_COMPILED, *slow_baselines) if options.is_gpu else ()))
        log = load_log(options, dataset)
        max_length = length // 10 if options.tiny else length
        make_case = partial(make_training_case, options, length=max_length, batch_size=128, rounds=3)
        yield make_case(f"{title} epoch", model, dataset, log, baselines=baselines)
        if not options.is_gpu:
            quarter = select_users(log, np.arange(0, log.num_users, 4))
            yield make_case(f"{title} epoch, a quarter of the users", model, dataset, quarter, baselines=slow_baselines)


def generate_default_size_cases(options: Options) -> Iterator[Case]:
    """The default model size and batch size for ML-1M. The baselines match them, but have no rotary positions."""
    if options.is_gpu:
        # A whole epoch with the default windows, rotary positions and seen-item exclusions. The baselines have neither
        # of the last two, and so do less work.
        defaults = {"dim": 128, "dropout": 0.3, "positions": "rotary", "skip_seen": True, "windows": "all"}
        log = load_log(options, "ml-1m")
        make_case = partial(make_training_case, options, "default SASRec epoch", "sasrec", "ml-1m", log)
        for length, batch_size in ((200, 35), (512, 29)):
            yield make_case(length, batch_size, baselines=(UNPADDED, UNPADDED_COMPILED), rounds=3, **defaults)
        return
    batch_size = 2 if options.tiny else 35
    log = _generate_three_batches(options, "ml-1m", batch_size, 200)
    make_case = partial(make_training_case, options, "SASRec of the default size, three steps", "sasrec", "ml-1m", log)
    for precision in dict.fromkeys([make_settings(options, "sasrec", log).precision, "float32"]):
        yield make_case(200, batch_size, dim=128, dropout=0.3, precision=precision)


def make_cadirec_case(options: Options) -> Case:
    """CaDiRec against seqrec's SASRec of the same size."""
    batch_size = 2 if options.tiny else 256
    log = _generate_three_batches(options, "beauty", batch_size, 50)

    def make_run(model: str, loss: str) -> Run:
        settings = make_settings(options, model, log, max_len=50, batch_size=batch_size, loss=loss, ff_ratio=2)
        return _make_seqrec_run(model, settings, log)

    implementations: dict[str, Callable[[], Run]] = {SEQREC: partial(make_run, "cadirec", "bce")}
    implementations |= {f"{SEQREC}'s SASRec, {loss}": partial(make_run, "sasrec", loss) for loss in ("ce", "bce")}
    token_count = log.num_events - log.num_users
    return Case("CaDiRec, three steps", f"{batch_size} x 50 (beauty)", token_count, "tokens", implementations)


def make_catalogue_case(options: Options) -> Case:
    """Sampled softmax with row-wise updates, on a large catalogue against a small one."""
    user_count = options.select_size(cpu=640, gpu=6400, tiny=2)
    batch_size = options.select_size(cpu=32, gpu=128, tiny=2)
    large_item_count, small_item_count = (200, 100) if options.tiny else (10**7, 10**5)
    overrides = {"loss": "sampled_softmax", "update": "rows", "max_len": 200, "batch_size": batch_size}

    def make_run(item_count: int) -> Run:
        log = generate_log("ml-1m", user_count, item_count, 21 if options.tiny else 201)
        return _make_seqrec_run("sasrec", make_settings(options, "sasrec", log, **overrides), log)

    implementations: dict[str, Callable[[], Run]] = {
        SEQREC: partial(make_run, large_item_count),
        f"{SEQREC} at {small_item_count:,} items": partial(make_run, small_item_count),
    }
    shape = f"{large_item_count:,} items"
    return Case("sampled steps, row-wise updates", shape, user_count, "windows", implementations, rounds=3)


def measure_time_to_accuracy(options: Options) -> Measurement:
    """Train twice to a test NDCG@10 of .20 on ML-1M, and return the second time. The first run compiles."""
    log = load_log(options, "ml-1m")
    print(f"first run, including the compilation of uncached kernels: {time_training_to_ndcg(log, 0.2):.1f} s")
    return Measurement(time_training_to_ndcg(log, 0.2))
