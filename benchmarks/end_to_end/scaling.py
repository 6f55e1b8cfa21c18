"""Shows how a run's time and memory grow with ten times the users, the items or the length, one at a time.

python -m benchmarks.end_to_end.scaling
"""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyarrow as pa
import torch

from seqrec import Interactions, Recommender
from seqrec.runtime.output import show_table

from ..case import sample_item_ids

_BASE_SIZES = {"user_count": 1000, "item_count": 2000, "length": 50}
# The defaults depend on the log, and so would change the workload.
_SETTINGS = {"epochs": 1, "max_len": 500, "loss": "ce", "dim": 64, "positions": "rotary", "skip_seen": False}


def _get_peak_kilobytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure_run(user_count: int, item_count: int, length: int) -> dict[str, float]:
    torch.manual_seed(0)
    events = sample_item_ids("zipf", item_count, user_count * length).numpy()
    offsets = np.arange(user_count + 1) * length
    log = Interactions(pa.array(np.arange(user_count)), pa.array(np.arange(item_count)), events, offsets)
    initial_kilobytes = _get_peak_kilobytes()
    start_time = time.perf_counter()
    model = Recommender(batch_size=4000 // length, **_SETTINGS).fit(log, refit=False)
    fit_end_time = time.perf_counter()
    epoch_seconds = model.metrics["train_seconds"]
    model.recommend(log)
    return {
        "epoch, s": round(epoch_seconds, 2),
        "rest of fit, s": round(fit_end_time - start_time - epoch_seconds, 2),
        "recommend, s": round(time.perf_counter() - fit_end_time, 2),
        "MB added": (_get_peak_kilobytes() - initial_kilobytes) // 1024,
    }


def main() -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        variants = [_BASE_SIZES, *(_BASE_SIZES | {name: 10 * size} for name, size in _BASE_SIZES.items())]
        show_table([sizes | pool.submit(_measure_run, **sizes).result() for sizes in variants])


if __name__ == "__main__":
    main()
