"""Refuses a run that cannot fit in memory, before it allocates any."""

import os
from pathlib import Path

import psutil
import torch

from ..batching.windows import Windows
from ..config.settings import Settings
from ..errors import SeqrecError
from ..models import SequenceModel
from ..runtime.processes import ProcessGroup

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Weights, gradient, two moments, the average, the best epoch's weights, and a backup while the average is evaluated.
_DENSE_COPIES = 7
_ROW_COPIES = 2


def get_available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    limits = [Path(path).read_text().strip() for path in _CONTAINER_LIMITS if os.access(path, os.R_OK)]
    host = min(psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit()), 2**62)
    return host // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def check_memory(
    model_class: type[SequenceModel], settings: Settings, item_count: int, windows: Windows, processes: ProcessGroup
) -> None:
    dim = settings.dim
    tokens = windows.capacity
    by_rows = settings.update == "rows"
    negatives = 0 if settings.loss == "ce" else settings.negatives * (1 if settings.shared_negatives else tokens)
    footprint = model_class.footprint(settings, windows.batch_size)
    table_hint = "lower dim" if by_rows else "use loss 'sampled_softmax' with update 'rows', or lower dim"
    table_size = item_count * dim * (2 - settings.tied) * (_ROW_COPIES if by_rows else _DENSE_COPIES)
    activation_size = tokens * footprint.per_token * (0.6 if settings.precision == "bfloat16" else 1)
    negatives_size = negatives * (10 + 3 * dim * processes.world_size * by_rows)
    float_counts = {
        f"the item table: {table_hint}": table_size,
        "the model's layers: lower dim, or have fewer": footprint.weights * _DENSE_COPIES,
        "a batch: lower batch_size or max_len": activation_size,
        "the negatives: lower negatives, or use shared_negatives": negatives_size,
        **footprint.others,
    }
    needed = 4 * sum(float_counts.values())
    available = min(processes.all_gather_object(get_available_bytes(torch.device(settings.device))))
    if needed > available:
        raise SeqrecError(
            f"This run needs about {needed / 2**30:.1f} GB on {settings.device}, and {available / 2**30:.1f} GB are "
            f"free. Most of it is for {max(float_counts, key=float_counts.__getitem__)}."
        )
