"""Times the operations on a trained model, each in a fresh process, and reports the processes' peak memory.

python -m benchmarks.end_to_end.large_model RUN books FILE [--operations load save ...]

RUN was trained on FILE without a refit. The update learns the held-out events of one user in 50.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from seqrec import Recommender
from seqrec.data.histories import compute_owner_indices
from seqrec.data.splits import split_log
from seqrec.runtime.output import show_table

from ..accuracy.datasets import read_dataset, select_events

_OPERATIONS = ("load", "save", "export", "encode_users", "recommend", "partial_fit")
_UPDATED_USER_INTERVAL = 50


def _prepare_call(operation: str, arguments: argparse.Namespace, directory: Path) -> Callable[[], object]:
    if operation == "load":
        return partial(Recommender.load, arguments.run)
    model = Recommender.load(arguments.run)
    if operation in ("save", "export"):
        return partial(getattr(model, operation), directory / ("model.onnx" if operation == "export" else "run"))
    log = read_dataset(arguments.dataset, arguments.file)
    if operation == "partial_fit":
        is_kept = compute_owner_indices(log.offsets) % _UPDATED_USER_INTERVAL == 0
        is_kept[split_log(log, model.settings).train.get_event_indices()] = True
    else:
        is_kept = compute_owner_indices(log.offsets) % arguments.one_user_in == 0
    return partial(getattr(model, operation), select_events(log, is_kept))


def time_operation(operation: str, arguments: argparse.Namespace) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as directory:
        call = _prepare_call(operation, arguments, Path(directory))
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        call()
        return {
            "operation": operation,
            "seconds": f"{time.perf_counter() - start_time:.1f}",
            "CPU seconds": f"{time.process_time() - start_cpu_time:.1f}",
            "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6,  # Linux counts KiB
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("dataset", help="a dataset of benchmarks.accuracy")
    parser.add_argument("file")
    parser.add_argument("--operations", nargs="+", choices=_OPERATIONS, default=_OPERATIONS)
    parser.add_argument("--one-user-in", type=int, default=1, help="the sample for encode_users and recommend")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        show_table(list(pool.map(partial(time_operation, arguments=arguments), arguments.operations)))


if __name__ == "__main__":
    main()
