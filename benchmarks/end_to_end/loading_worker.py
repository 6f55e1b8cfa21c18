"""Prepares a CSV file for training in a fresh process, and prints the seconds and the peak resident bytes.

python -m benchmarks.end_to_end.loading_worker EVENTS.csv
"""

import re
import sys
import time
from pathlib import Path

import seqrec
from seqrec.batching.seen import SeenItems
from seqrec.batching.windows import Windows
from seqrec.config.settings import Settings
from seqrec.data.splits import split_log
from seqrec.pipeline.statistics import compute_statistics
from seqrec.storage.event_index import compute_fingerprint


def main(path: str) -> None:
    start_time = time.perf_counter()
    log = seqrec.read_interactions(path)
    split = split_log(log, Settings())
    compute_fingerprint(log, split)
    compute_statistics(split, log.num_items)
    # Both are alive at once, as in a training run.
    _batch_sources = (Windows(split.train, 200, 128), SeenItems(split.train, log.num_items, "cpu"))
    status_path = Path("/proc/self/status")  # getrusage would include the parent's memory.
    peak_kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", status_path.read_text())[0]) if status_path.exists() else 0
    print(time.perf_counter() - start_time, 1024 * peak_kilobytes)


if __name__ == "__main__":
    main(sys.argv[1])
