"""Trains a model on histories, one epoch at a time."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..batching.negatives import make_sampler
from ..batching.seen import SeenItems
from ..batching.source import BatchSource
from ..batching.windows import Windows, round_token_count
from ..config.settings import Settings
from ..data.features import ItemFeatures
from ..data.histories import Histories, IndexArray
from ..data.inputs import add_input_fields
from ..errors import SeqrecError
from ..kernels.common.backend import INTERPRETED, runs_on_triton
from ..models import ModelChoice, SequenceModel, find_model, get_class_path
from ..runtime.hardware import keep_freed_memory
from ..runtime.processes import ProcessGroup
from .graphed_step import GraphedStep
from .kernel_check import find_kernel_mismatch, run_dry_step
from .memory import check_memory
from .step import TrainingStep


class Trainer:
    """`settings` must have its device and precision resolved. A class or a name gives a new model.

    `trained_items` are the items whose embeddings a given model has already learned.
    """

    def __init__(
        self,
        model: ModelChoice | SequenceModel,
        settings: Settings,
        item_count: int,
        train: Histories,
        processes: ProcessGroup | None = None,
        features: ItemFeatures | None = None,
        trained_items: IndexArray | None = None,
    ) -> None:
        self.settings = settings
        self.processes = processes or ProcessGroup()
        self.device = device = torch.device(settings.device)
        model_class = type(model) if isinstance(model, SequenceModel) else find_model(model)
        train = add_input_fields(train, settings, model_class.get_batch_fields(settings))
        # A causal model's last event is a target only.
        inputs = train._replace(lengths=np.maximum(train.lengths - model_class.causal, 0))
        if not inputs.lengths.any():
            raise SeqrecError(
                f"There is nothing to train on: none of the {len(train.lengths):,} users has two events outside the "
                "held-out ones."
            )
        if settings.windows == "newest":
            inputs = inputs.truncate(settings.max_len)
        self.windows = Windows(inputs, settings.max_len, -(-settings.batch_size // self.processes.world_size))
        check_memory(model_class, settings, item_count, self.windows, self.processes)
        if device.type == "cpu":
            keep_freed_memory()
        torch.manual_seed(settings.seed)
        self.model: SequenceModel = (
            model if isinstance(model, SequenceModel) else model_class.from_run_settings(item_count, settings, features)
        )
        self.model.to(device)
        if self.model is not model:
            counts = torch.from_numpy(train.count_items(item_count))
            self.model.mark_trained(counts > 0)
            self.model.set_popularity(counts)
        averaged_steps = settings.averaging * len(self.windows) / (self.windows.batch_size * self.processes.world_size)
        sampler = make_sampler(settings.sampling if settings.loss != "ce" else "uniform", item_count, train, device)
        seen = SeenItems(train, item_count, device) if settings.skip_seen else None
        source = BatchSource(train, device, longest=self.windows.longest, with_next=model_class.causal, seen=seen)
        if any(map(is_lazy, self.model.state_dict(keep_vars=True).values())):
            self._initialize_lazy_layers(source)
        self.step = TrainingStep(self.model, settings, source, sampler, self.processes, 1 - 1 / max(averaged_steps, 1))
        if self.step.row_update and trained_items is not None:
            self.step.row_update.enable_bias_correction(torch.from_numpy(trained_items).to(device))
        self._graphed: GraphedStep | None = None
        self._has_fixed_shape = device.type == "cuda" or settings.compile or self.processes.world_size > 1
        self.average = self.step.optimizer.average

    @torch.no_grad()
    def _initialize_lazy_layers(self, source: BatchSource) -> None:
        self.model.eval()(source.gather_batch(self._sample_windows(), self.windows.capacity))

    def _sample_windows(self) -> Tensor:
        return torch.from_numpy(self.windows.make_epoch_batches(np.random.default_rng(0))[0, 0]).to(self.device)

    @property
    def uses_triton(self) -> bool:
        return runs_on_triton(self.device, getattr(torch, self.settings.precision))

    def precompile(self, validate: Callable[[SequenceModel], object] | None) -> None:
        """Compile the kernels of a step and of `validate` in parallel.

        That takes a dry run on meaningless values, which a custom model's code might not survive.
        """
        if not self.uses_triton or INTERPRETED or get_class_path(type(self.model)) is not None:
            return
        from ..kernels.common.precompile import precompile_kernels

        functions: list[Callable[[], object]] = [
            partial(run_dry_step, self.step, self._sample_windows(), self.windows.capacity)
        ]
        # With several processes, a validation waits for the others, which an error in one of them would deadlock.
        if validate is not None and self.processes.world_size == 1:
            functions.append(partial(validate, self.model))
        precompile_kernels(functions)

    def find_kernel_mismatch(self) -> str | None:
        """Return the first mismatch between the backends in any process, or None."""
        mismatch = (
            find_kernel_mismatch(self.step, self._sample_windows(), self.windows.capacity) if self.uses_triton else None
        )
        return next(filter(None, self.processes.all_gather_object(mismatch)), None)

    def close(self) -> None:
        if self._graphed is not None:
            self._graphed.release()
            self._graphed = None

    def train_epoch(self, epoch: int, on_step: Callable[[int, int], None] | None = None) -> dict[str, float]:
        """An epoch's randomness comes from the seed and its number alone, so a resumed run repeats it."""
        start_time = time.perf_counter()
        rng = np.random.default_rng([self.settings.seed, epoch])
        torch.manual_seed(int(rng.integers(2**62)) + self.processes.rank)
        plan = self.windows.make_epoch_batches(rng, self.processes.world_size)[:, self.processes.rank]
        sizes = plan[:, 1].sum(1).tolist()
        self.average.truncate(max(epoch - 1, 0) * len(plan) // 4)
        self.model.train()
        self.step.optimizer.buffers.synchronize()
        if self._graphed is None and self.settings.cuda_graph and self.device.type == "cuda" and self.uses_triton:
            self._graphed = GraphedStep(self.step)
        run_step = self._graphed or self.step
        for step_count, (windows, size) in enumerate(
            zip(torch.from_numpy(plan).to(self.device), sizes, strict=True), 1
        ):
            run_step(windows, self.windows.capacity if self._has_fixed_shape else round_token_count(size))
            if on_step:
                on_step(step_count, len(plan))
        self.average.step_count += len(plan)
        # Running statistics, such as BatchNorm's, have followed each process's batches.
        self.processes.broadcast_(list(self.model.buffers()))
        losses = self.step.pop_losses()
        # The norm also catches a last step that made the weights non-finite after a finite loss.
        weight_norm = torch.nn.utils.get_total_norm([x for x in self.model.parameters() if x.is_floating_point()])
        if not math.isfinite(losses["loss"] + float(weight_norm)):
            raise SeqrecError(
                f"The loss is not finite in epoch {epoch}, so training has stopped. Any saved state is from before "
                "that epoch. Try a lower learning_rate."
            )
        return {"epoch": epoch, **losses, "train_seconds": time.perf_counter() - start_time}

    def finish(self) -> SequenceModel:
        """Return the model in evaluation mode, with the moving average of its weights."""
        self.average.copy_to_parameters()
        return self.model.eval()
