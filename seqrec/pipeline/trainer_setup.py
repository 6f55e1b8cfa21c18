"""Selects a run's device and backend, and falls back to PyTorch if the kernels fail their check."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from ..config.settings import Settings
from ..errors import SeqrecError
from ..kernels import use_backend
from ..models import SequenceModel
from ..runtime.hardware import use_backend_setting
from ..runtime.phases import time_phase
from ..runtime.randomness import fork_random_state
from ..training.trainer import Trainer


@contextmanager
def use_device_settings(settings: Settings) -> Iterator[ExitStack]:
    """Yield the `backend_stack` of `open_trainer`."""
    device = torch.device(settings.device)
    cuda_device = torch.cuda.device(device if device.type == "cuda" else -1)
    with use_backend_setting(settings.backend), cuda_device, torch.enable_grad(), ExitStack() as stack:
        yield stack


@contextmanager
def open_trainer(
    make_trainer: Callable[[], Trainer],
    device: str,
    backend_stack: ExitStack,
    validate: Callable[[SequenceModel], object] | None = None,
) -> Iterator[Trainer]:
    """Build a trainer, compile its kernels together with those of `validate`, and check them.

    After a failed check, `backend_stack` holds the PyTorch backend, and the trainer's settings name it.
    """
    with fork_random_state(torch.device(device)):
        with time_phase("prepare"):
            trainer = make_trainer()
        with time_phase("compile"):
            trainer.precompile(validate)
        with time_phase("check_kernels"):
            mismatch = trainer.find_kernel_mismatch()
    with closing(trainer):
        if mismatch:
            message = f"The Triton kernels failed their check against the PyTorch path on {device}: {mismatch}."
            hint = "`seqrec check` names the failing op."
            if trainer.settings.backend == "triton":
                raise SeqrecError(f"{message} Use backend 'auto' or 'torch'. {hint}")
            if trainer.processes.rank == 0:
                warnings.warn(f"{message} This run takes the PyTorch path. {hint}", stacklevel=1)
            trainer.settings = replace(trainer.settings, backend="torch")
            backend_stack.enter_context(use_backend("torch"))
        yield trainer
