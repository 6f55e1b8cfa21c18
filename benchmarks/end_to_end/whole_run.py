"""Times the whole `seqrec train` command by phase: from an empty Triton cache, and then from a warm one.

python -m benchmarks.end_to_end.whole_run --results FILE.json DATA [options of seqrec train]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from seqrec.runtime.files import write_json


def time_command(train_options: list[str], output_directory: Path, cache_directory: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "seqrec", "train", *train_options, "--out", output_directory]
    start_time = time.perf_counter()
    subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": str(cache_directory)}, check=True)
    seconds = time.perf_counter() - start_time
    metrics = json.loads((output_directory / "metrics.json").read_text())
    history = [json.loads(record) for record in (output_directory / "history.jsonl").read_text().splitlines()]
    phases = metrics["phase_seconds"]
    return {
        "seconds": seconds,
        "phase_seconds": phases | {"save_and_exit": seconds - sum(phases.values())},
        "last_epoch_seconds": history[-1]["train_seconds"],
        "epochs": metrics["epochs"],
        "best_epoch": metrics["best_epoch"],
        "test_ndcg@10": metrics["test"]["ndcg@10"],
        "compiled_kernels": len(list(cache_directory.glob("*/*.cubin"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, required=True, metavar="FILE.json")
    arguments, train_options = parser.parse_known_args()
    results = {}
    with tempfile.TemporaryDirectory() as directory:
        for cache_state in ("cold", "warm"):
            results[cache_state] = time_command(train_options, Path(directory, cache_state), Path(directory, "triton"))
            write_json(arguments.results, results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
