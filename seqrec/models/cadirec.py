"""CaDiRec: Cui et al., "Diffusion-based Contrastive Learning for Sequential Recommendation", arXiv 2405.09369."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..batching.batch import IGNORE, Batch
from ..batching.negatives import UniformSampler
from ..config.profile import LogProfile
from ..config.schema import setting
from ..config.settings import LOSS_DEFAULTS
from ..kernels import chunked_cross_entropy, sampled_softmax, top_k_items
from .base import Footprint
from .diffusion import Diffusion, NoisedSubset
from .sasrec import PAPER_TRAINING, SASRec
from .task import Task, Term
from .transformer import PAPER_SETTINGS, Transformer


@dataclass(frozen=True)
class DiffusionTask(Task):
    noised: NoisedSubset  # the tokens that the denoiser trains on
    timesteps: Tensor  # [histories]
    doubled: Batch  # every history twice. Its `items` are token indices of `batch`
    replaced: NoisedSubset  # the tokens of `doubled` to replace


class CaDiRec(SASRec):
    """SASRec with a contrastive loss over two views of each history, in which diffusion replaces some items.

    Takes the arguments of `SequenceModel`.
    """

    name = "cadirec"
    row_updates = False  # rounding reads every row
    loss_defaults = LOSS_DEFAULTS | {"bce": {"negatives": 16}}

    class Settings(SASRec.Settings):
        mask_ratio: float = setting(0.3, "fraction of a history that is noised or replaced", ge=0, le=1)
        contrast_weight: float = setting(0.03, "alpha, the weight of the contrastive loss", ge=0)
        diffusion_weight: float = setting(0.2, "beta, the weight of the diffusion loss", ge=0)
        temperature: float = setting(16.0, "temperature of the contrastive loss", ge=1e-6)
        denoiser_blocks: int = setting(1, "number of denoiser blocks", ge=1, le=64)
        diffusion_steps: int = setting(1000, "number of steps in the noise schedule", ge=1, le=100_000)
        reverse_steps: int = setting(2, "number of denoiser passes in the reverse process", ge=1)

        @property
        def has_blocks(self) -> bool:
            return True  # the denoiser always has blocks

        def conflicts(self) -> Iterator[str]:
            yield from super().conflicts()
            if self.contrast_weight > 0 and self.reverse_steps > self.diffusion_steps:
                yield f"reverse_steps ({self.reverse_steps}) cannot exceed diffusion_steps ({self.diffusion_steps})."

        def idle(self) -> dict[str, str]:
            idle = super().idle()
            if self.contrast_weight == 0:
                idle |= dict.fromkeys(("temperature", "reverse_steps"), "contrast_weight is 0")
            if self.contrast_weight == self.diffusion_weight == 0:
                unused = ("mask_ratio", "denoiser_blocks", "diffusion_steps")
                idle |= dict.fromkeys(unused, "contrast_weight and diffusion_weight are 0")
            return idle

    settings: Settings

    @classmethod
    def defaults(cls, log: LogProfile | None) -> dict[str, Any]:
        # Skips SASRec's defaults, which were tuned for the full softmax.
        values = Transformer.defaults(log) | {"loss": "bce", "ff_ratio": 2}
        return values | ({"learning_rate": 6e-3} if log and not log.long_histories else {})

    @classmethod
    def paper(cls, log: LogProfile) -> dict[str, Any]:
        """Return the authors' MovieLens settings for long histories, and their Amazon settings for short ones."""
        values = {"mask_ratio": 0.1, "contrast_weight": 0.1, "temperature": 1.0, "beta2": 0.999, "reverse_steps": 5}
        if log.long_histories:
            values |= {"dropout": 0.1, "attention_dropout": 0.1, "diffusion_weight": 0.1, "epochs": 300}
        else:
            values |= {"dropout": 0.5, "attention_dropout": 0.5, "denoiser_blocks": 2, "epochs": 400}
        return PAPER_SETTINGS | PAPER_TRAINING | values

    @classmethod
    def footprint(cls, settings: Transformer.Settings, histories: int) -> Footprint:
        # The history, its two views and the denoiser each hold an encoder's activations.
        weights, per_token, _ = super().footprint(settings, histories)
        return Footprint(weights, 4 * per_token, {"the contrastive loss: lower batch_size": 12 * (2 * histories) ** 2})

    def add_layers(self) -> None:
        super().add_layers()
        settings = self.settings
        make_denoiser = partial(self.make_encoder, settings.denoiser_blocks, causal=False)
        self.diffusion = Diffusion(settings.dim, settings.diffusion_steps, settings.reverse_steps, make_denoiser)

    def draw(self, batch: Batch, sampler: UniformSampler | None = None) -> DiffusionTask:
        doubled = _make_doubled_layout(batch)
        return DiffusionTask(
            **vars(super().draw(batch, sampler)),
            noised=self._draw_subset(batch),
            timesteps=torch.randint_like(batch.lengths, self.settings.diffusion_steps),
            doubled=doubled,
            replaced=self._draw_subset(doubled),
        )

    def losses(self, task: Task) -> dict[str, Term]:
        assert isinstance(task, DiffusionTask)
        batch = task.batch
        token_count = len(task.batch.items)
        if self.settings.contrast_weight == 0:
            states = self._encode_checked(batch, None)
            return {"items": self.item_loss(states, task), "diffusion": self._compute_variational_bound(states, task)}
        views = self._generate_views(batch, task.doubled, task.replaced)
        # Encoding the histories and their views in one pass avoids accumulating two gradients per weight.
        combined = batch.concatenate(views)
        history_count = len(batch.offsets) - 1
        rows = torch.cat([torch.arange(token_count, device=batch.items.device), combined.last_tokens[history_count:]])
        states, view_vectors = self._encode_checked(combined, rows).split([token_count, 2 * history_count])
        return {
            "items": self.item_loss(states, task),
            "contrast": self._compute_contrast(view_vectors, views.lengths > 0),
            "diffusion": self._compute_variational_bound(states, task),
        }

    def augmented_views(self, history: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return two views of the newest `max_len` items of `history`, each with a different subset replaced."""
        batch = self.batch([history])
        doubled = _make_doubled_layout(batch)
        views = self._generate_views(batch, doubled, self._draw_subset(doubled))
        first, second = views.items[views.real].view(2, -1).tolist()
        return first, second

    def _draw_subset(self, batch: Batch) -> NoisedSubset:
        return NoisedSubset.draw(batch, self.settings.mask_ratio, self.settings.dim)

    @torch.no_grad()
    def _generate_views(self, batch: Batch, doubled: Batch, replaced: NoisedSubset) -> Batch:
        generated = self.diffusion.generate(self.encode(batch, None)[doubled.items], doubled, replaced)
        # An item without events scores 0 in training. That may be the top score, and a view would then train its row.
        is_trained = None if self.item_features is None else self.item_features.trained.squeeze(1) > 0
        # A diverged model returns -1. Its non-finite loss then stops the run.
        proposals = top_k_items(generated, self.table, 1, allow=is_trained)[1].squeeze(1).clamp(min=0)
        views = batch.fill_layout(doubled)
        return views._replace(items=replaced.scatter(views.items, proposals))

    def _compute_contrast(self, vectors: Tensor, is_nonempty: Tensor) -> Term:
        view_indices = torch.arange(is_nonempty.shape[0], device=is_nonempty.device)
        partner_indices = view_indices.roll(is_nonempty.shape[0] // 2)
        # The loss ignores negatives equal to the target, which excludes the view itself and empty histories.
        negatives = torch.where(is_nonempty, view_indices, partner_indices.unsqueeze(1))
        negatives.diagonal().copy_(partner_indices)
        targets = torch.where(is_nonempty, partner_indices, IGNORE)
        loss = sampled_softmax(vectors / self.settings.temperature, vectors, targets, negatives)
        return Term(loss, is_nonempty.sum(), self.settings.contrast_weight)

    def _compute_variational_bound(self, states: Tensor, task: DiffusionTask) -> Term:
        batch = task.batch
        subset = task.noised
        clean = subset.gather(states)
        is_valid = subset.chosen.used
        valid_count = is_valid.sum()
        predicted = self.diffusion.predict(states, batch, subset, clean, task.timesteps)
        squared_error = F.mse_loss(predicted, clean, reduction="none").mul(is_valid.unsqueeze(1)).sum()
        items = torch.where(is_valid, subset.gather(batch.items), IGNORE)
        rounding_loss = chunked_cross_entropy(predicted, self.table, items)
        return Term(
            rounding_loss.add(squared_error / valid_count.clamp(min=1), alpha=1 / self.settings.dim),
            valid_count,
            self.settings.diffusion_weight,
        )


def _make_doubled_layout(batch: Batch) -> Batch:
    return batch.make_token_layout(
        batch.offsets[:-1].repeat(2), batch.lengths.repeat(2), 2 * len(batch.items), batch.longest
    )
