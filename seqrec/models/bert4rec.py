"""BERT4Rec: Sun et al., "Sequential Recommendation with Bidirectional Encoder Representations", CIKM 2019."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..batching.batch import IGNORE, Batch
from ..batching.negatives import UniformSampler
from ..config.profile import LogProfile
from ..config.schema import setting
from .layers import Linear
from .task import Task, Term
from .transformer import PAPER_SETTINGS, Transformer


@dataclass(frozen=True)
class ClozeTask(Task):
    masked: Tensor  # [tokens] bool
    rows: Tensor  # [targets]: the token index of each target


class BERT4Rec(Transformer):
    """Bidirectional attention, trained to predict masked items. Takes the arguments of `SequenceModel`."""

    name = "bert4rec"
    causal = False

    class Settings(Transformer.Settings):
        mask_ratio: float = setting(0.3, "fraction of a history that is masked", ge=0, le=1)
        last_mask_share: float = setting(1 / 11, "fraction of samples that mask only the last item", ge=0, le=1)

        def idle(self) -> dict[str, str]:
            return super().idle() | ({"mask_ratio": "last_mask_share is 1"} if self.last_mask_share == 1 else {})

    settings: Settings

    @classmethod
    def defaults(cls, log: LogProfile | None) -> dict[str, Any]:
        values = super().defaults(log) | {"block": "post_norm"}
        if log:
            values |= {"dropout": 0.1} if log.long_histories else {"dropout": 0.3, "mask_ratio": 0.6}
        return values

    @classmethod
    def paper(cls, log: LogProfile) -> dict[str, Any]:
        """Return the authors' MovieLens settings for long histories, and their Amazon settings for short ones."""
        values = {
            "loss": "ce",
            "dropout": 0.1,
            "attention_dropout": 0.1,
            "mask_ratio": 0.2 if log.long_histories else 0.6,
        }
        return PAPER_SETTINGS | values | {"beta2": 0.999, "epochs": 400, "patience": 20}

    def add_layers(self) -> None:
        super().add_layers()
        dim = self.settings.dim
        self.mask = self.make_table(1)
        self.head = nn.Sequential(Linear(dim, dim), nn.GELU(), nn.LayerNorm(dim))
        # Only the full softmax takes a bias.
        if self.settings.loss == "ce":
            self.item_bias = nn.Parameter(torch.zeros(self.num_items))

    @property
    def context(self) -> int:
        return self.settings.max_len - 1

    def encode(self, batch: Batch, rows: Tensor | None = None, masked: Tensor | None = None) -> Tensor:
        """Like `SequenceModel.encode`, with [MASK] replacing the items where `masked`, [tokens] bool, is true."""
        x = self.embed(batch)
        if masked is not None:
            mask = self.mask * self.settings.dim**0.5
            if self.event_inputs.ahead is not None:
                # A mask gets the next-event embedding that the preceding token would get in a causal model.
                conditioned_mask = self.event_inputs.add_next_event(mask, batch).roll(1, 0)
                mask = torch.where(batch.first_tokens.unsqueeze(1), mask, conditioned_mask)
            x = torch.where(masked.unsqueeze(1), mask, x)
        return self.head(self.encoder(x, batch, rows))

    def user_vectors(self, batch: Batch) -> Tensor:
        # Append a copy of each history's newest event, and mask its item.
        token_count = batch.items.shape[0] + batch.offsets.shape[0] - 1
        layout = batch.make_token_layout(batch.offsets[:-1], batch.lengths + 1, token_count, batch.longest + 1)
        is_appended = layout.ages == 0
        extended_batch = batch.fill_layout(layout._replace(items=(layout.items - is_appended.long()).clamp(min=0)))
        return self.encode(extended_batch, extended_batch.last_tokens, is_appended)

    def draw(self, batch: Batch, sampler: UniformSampler | None = None) -> ClozeTask:
        masks_last_only = torch.rand(batch.lengths.shape, device=batch.items.device) < self.settings.last_mask_share
        masked, _, rows, is_valid = batch.choose_tokens(
            self.settings.mask_ratio, ~masks_last_only[batch.owners] | (batch.ages == 0)
        )
        targets = torch.where(is_valid, batch.items[rows], IGNORE)
        return ClozeTask(**vars(self.task(batch, targets, batch.owners[rows], sampler)), masked=masked, rows=rows)

    def losses(self, task: Task) -> dict[str, Term]:
        assert isinstance(task, ClozeTask)
        return {"items": self.item_loss(self.encode(task.batch, task.rows, task.masked), task)}
