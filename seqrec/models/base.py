"""The base class of all models: class-level declarations, the item table and the next-item losses."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..batching.batch import IGNORE, Batch
from ..batching.negatives import UniformSampler
from ..config.profile import LogProfile
from ..config.schema import reject_unused_settings
from ..config.settings import LOSS_DEFAULTS, ModelSettings
from ..data.features import ItemFeatures
from ..errors import SeqrecError
from ..kernels import chunked_cross_entropy, sampled_bce, sampled_softmax
from .attention_maps import add_request_fields, record_attention_weights
from .events import EventInputs, get_input_fields
from .features import FeatureEmbedding
from .layers import select_rows
from .task import Task, Term, compute_total_loss


class Footprint(NamedTuple):
    """An estimate of training memory, in floats, excluding the item table and the negatives.

    Attributes:
        weights: Parameter count of the model's layers.
        per_token: Activations stored per token.
        others: Other allocations. Each key names one and how to reduce it, for the error message.
    """

    weights: float
    per_token: float
    others: Mapping[str, float] = {}


class SequenceModel(nn.Module):
    """A model that predicts the next item at every position. A subclass defines `add_layers` and `encode`.

    Args:
        num_items: Items are indices 0 to `num_items - 1`. Padding and masks have no row, so they are never scored.
        features: Item features, whose embeddings are added to the item table's. Default: none.
        allow_unused_settings: Accept settings that have no effect, as a run's resolved settings do. Default: False.
        **settings: Values for the fields of `Settings`.

    Attributes:
        name: The name in reports and saved runs. Default: the class name in lower case.
        causal: Whether batches have `next_items` and no token sees a later one.
        row_updates: Whether the item table is read only through `embed` and `item_loss`.
        loss_defaults: Default settings by loss name, outside the "paper" preset.

    Raises:
        SeqrecError: If a setting is unknown, invalid or has no effect.
    """

    name: ClassVar[str]
    causal: ClassVar[bool] = True
    row_updates: ClassVar[bool] = True
    loss_defaults: ClassVar[Mapping[str, dict[str, Any]]] = LOSS_DEFAULTS

    class Settings(ModelSettings):
        """The model's settings. To add some, subclass the parent model's `Settings`."""

    settings: Settings

    @classmethod
    def defaults(cls, log: LogProfile | None) -> dict[str, Any]:
        """Return defaults for the settings that the user did not set.

        Args:
            log: Statistics of the training events, or None if the model is built directly.
        """
        if log is None:
            return {}
        values: dict[str, Any] = (
            {"max_len": 200, "dropout": 0.3} if log.long_histories else {"max_len": 50, "dropout": 0.5}
        )
        return values | ({"loss": "sampled_softmax", "dropout": 0.2} if log.large_catalogue else {})

    @classmethod
    def paper(cls, log: LogProfile) -> dict[str, Any]:
        """Return the settings of the "paper" preset for the training statistics `log`.

        Raises:
            SeqrecError: If the model does not override this method.
        """
        raise SeqrecError(f"preset 'paper' would do nothing: {cls.name} has no such preset.")

    @classmethod
    def get_unused_settings(cls, settings: Any) -> dict[str, str]:
        """Return {name: reason} for the settings that have no effect in this model."""
        return settings.idle()

    @classmethod
    def event_fields(cls, settings: Any) -> tuple[str, ...]:
        """Return the names of the event fields, such as "times", that the model's layers read under `settings`."""
        return ()

    @classmethod
    def get_batch_fields(cls, settings: Any) -> set[str]:
        """Return `event_fields` and the fields that `embed` reads."""
        return {*cls.event_fields(settings), *get_input_fields(settings)}

    @classmethod
    def footprint(cls, settings: Any, histories: int) -> Footprint:
        """Estimate the memory for a batch of `histories` histories under `settings`. The default assumes one layer."""
        return Footprint(weights=4 * settings.dim**2, per_token=8 * settings.dim)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # `name` is not inherited: a subclass would otherwise be saved as its parent.
        cls.name = vars(cls).get("name", cls.__name__.lower())
        parent = next(base for base in cls.__bases__ if issubclass(base, SequenceModel))
        if not issubclass(cls.Settings, parent.Settings):
            raise TypeError(f"{cls.__name__}.Settings must extend {parent.__name__}.Settings.")

    def __init__(
        self,
        num_items: int,
        *,
        features: ItemFeatures | None = None,
        allow_unused_settings: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        values = self.defaults(None) | self.Settings.check(settings)
        values = self.loss_defaults.get(values.get("loss", ""), {}) | values
        self.num_items = num_items
        self.settings = self._select_settings(values)
        if not allow_unused_settings:
            reject_unused_settings(settings, self.get_unused_settings(self.settings))
        self.items = self.make_table(num_items)
        self.scored_items = None if self.settings.tied else self.make_table(num_items)
        self.item_bias: Tensor | None = nn.Buffer(torch.zeros(num_items)) if self.settings.popularity_bias else None
        self.item_features = None if features is None else FeatureEmbedding(features, self.settings.dim)
        self.event_inputs = EventInputs(self.settings, embeds_request_time=self.embeds_request_time)
        self.add_layers()

    @classmethod
    def from_run_settings(cls, num_items: int, settings: ModelSettings, features: ItemFeatures | None = None) -> Self:
        model_settings = cls._select_settings(vars(settings))
        return cls(num_items, features=features, allow_unused_settings=True, **vars(model_settings))

    @classmethod
    def _select_settings(cls, values: Mapping[str, Any]) -> Settings:
        return cls.Settings(**{name: values[name] for name in cls.Settings.get_declarations() if name in values})

    def add_layers(self) -> None:
        """Create the model's layers from `self.settings`. The item table `self.items` already exists."""

    def encode(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Compute token states, for both training and inference.

        Args:
            batch: The packed histories.
            rows: [rows] indices of the tokens whose states to return. Default: all tokens.

        Returns:
            [tokens, dim], or [rows, dim].
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode(self, batch, rows=None)")

    def _encode_checked(self, batch: Batch, rows: Tensor | None) -> Tensor:
        states = self.encode(batch, rows)
        expected_shape = ((batch.items if rows is None else rows).shape[0], self.settings.dim)
        if states.shape != expected_shape:
            raise SeqrecError(
                f"{type(self).__name__}.encode must return [tokens, dim], or [rows, dim] when `rows` is given: "
                f"expected {list(expected_shape)}, not {list(states.shape)}."
            )
        return states

    def user_vectors(self, batch: Batch) -> Tensor:
        """Return the [histories, dim] vectors that score each history's next item. Undefined for an empty history."""
        return self._encode_checked(batch, batch.last_tokens)

    def draw(self, batch: Batch, sampler: UniformSampler | None = None) -> Task:
        """Make the random draws of one training step, except dropout.

        Args:
            batch: A training batch.
            sampler: The sampler of negatives. Default: uniform.

        Returns:
            The task to pass to `losses`.

        Raises:
            ValueError: If `batch` has no `next_items`.
        """
        if batch.next_items is None:
            raise ValueError("batch.next_items is None: build the batch with for_training=True")
        return self.task(batch, batch.next_items, batch.owners, sampler)

    def losses(self, task: Task) -> dict[str, Term]:
        """Return the loss terms of `task`, which comes from `draw`, by name. The training history logs each."""
        return {"items": self.item_loss(self._encode_checked(task.batch, None), task)}

    def forward(self, batch: Batch) -> Tensor:
        """Return the scalar training loss of `batch`, which is built with `for_training=True`."""
        return compute_total_loss(self.losses(self.draw(batch)))

    @property
    def table(self) -> Tensor:
        """[num_items, dim]. The scores are `user_vectors(batch) @ table.T + item_bias`."""
        return self._compute_scoring_table(self.item_tables[-1], None)

    @property
    def item_tables(self) -> list[Tensor]:
        """The id embedding tables: the input table, then the output table if they are not tied."""
        return [self.items] if self.scored_items is None else [self.items, self.scored_items]

    def _compute_scoring_table(self, id_embeddings: Tensor, items: Tensor | None) -> Tensor:
        """`id_embeddings` holds the rows of `items`, or of all items if `items` is None."""
        if (features := self.item_features) is None:
            return self.transform_scoring_table(id_embeddings)
        table = self.transform_scoring_table(features.add_to(id_embeddings, items))
        # An item without events occurs only as a negative, which would push down the scores of its features.
        return table * select_rows(features.trained, items) if self.training else table

    def transform_scoring_table(self, table: Tensor) -> Tensor:
        """Map item embeddings to the vectors that scores use."""
        return table

    @torch.no_grad()
    def mark_trained(self, trained: Tensor) -> None:
        """`trained`: [items] bool, the items with training events. With features, zero the others' id embeddings."""
        if self.item_features is not None:
            self.item_features.trained.copy_(trained.unsqueeze(1))
            for table in self.item_tables:
                table.mul_(self.item_features.trained)

    @torch.no_grad()
    def set_popularity(self, counts: Tensor) -> None:
        """`counts`: [items] training events. Under `popularity_bias`, the layers learn only what differs from them."""
        if self.settings.popularity_bias and self.item_bias is not None:
            self.item_bias.copy_(counts.log1p())

    @property
    def embeds_request_time(self) -> bool:
        return self.settings.request_time

    @property
    def context(self) -> int:
        """The number of most recent events that `user_vectors` reads."""
        return self.settings.max_len

    def make_table(self, row_count: int) -> nn.Parameter:
        return nn.Parameter(self.initialize_weight(torch.empty(row_count, self.settings.dim)))

    def initialize_weight(self, weight: Tensor) -> Tensor:
        return nn.init.normal_(weight, std=0.02)

    def batch(self, histories: Sequence[Sequence[int]], *, for_training: bool = False) -> Batch:
        """Pack histories into a batch on the model's device.

        Args:
            histories: Lists of item indices, oldest first. Each is truncated to the newest events that fit the model.
            for_training: Build a training batch, with `next_items` if the model is causal. Default: False.

        Raises:
            ValueError: If `histories` is empty or has an index outside the item table.
        """
        shift = int(for_training and self.causal)
        max_event_count = self.settings.max_len + shift if for_training else self.context
        truncated = [list(history[-max_event_count:]) for history in histories]
        events = [item for history in truncated for item in history]
        invalid_items = [item for item in events if not 0 <= item < self.num_items]
        if not truncated or invalid_items:
            raise ValueError(
                f"histories must be one or more lists of item indices from 0 to {self.num_items - 1}; "
                f"got {invalid_items[0] if invalid_items else 'no list'}"
            )
        event_counts = torch.tensor([len(history) for history in truncated], device=self.items.device)
        lengths = (event_counts - shift).clamp(min=0)
        return Batch.gather(
            event_counts.new_tensor([*events, 0]),
            event_counts.cumsum(0) - event_counts,
            lengths,
            max(1, int(lengths.sum())),
            with_next=shift > 0,
            longest=max(map(len, truncated)) - shift,
        )

    @torch.no_grad()
    def attention_weights(
        self,
        histories: Sequence[Sequence[int]],
        times: Sequence[Sequence[float]] | None = None,
        *,
        kinds: Sequence[Sequence[str]] | None = None,
        at: Sequence[float] | None = None,
    ) -> list[Tensor]:
        """Compute the attention weights with which `user_vectors` encodes each history, without dropout.

        Args:
            histories: Non-empty lists of item indices, oldest first. Only the newest `context` events are read.
            times: Each event's time: Unix time, or the log's own numbers if `time_unit` is not 0. Default: unknown.
            kinds: Each event's type. Default: unknown.
            at: For each history, the time that the prediction is for. Needs `request_time`. Default: unknown.

        Returns:
            One [blocks, heads, queries, keys] tensor per history. BERT4Rec's last query and key are its [MASK].

        Raises:
            ValueError: If an argument does not match `histories`, or the model has no attention.
        """
        fields = self.get_batch_fields(self.settings)
        per_history = {"times": times, "kinds": kinds, "at": at}
        for name, values in per_history.items():
            if values is not None and len(values) != len(histories):
                raise ValueError(f"{name} must have an entry for each of {len(histories)} histories; got {len(values)}")
        weights = []
        for index, history in enumerate(histories):
            inputs = {name: values[index] for name, values in per_history.items() if values is not None}
            batch = add_request_fields(self.batch([history]), history, self.settings, fields, **inputs)
            weights.append(record_attention_weights(self, batch))
        return weights

    def embed(self, batch: Batch) -> Tensor:
        """Return [tokens, dim]: the item embeddings times sqrt(dim), plus the time and event type embeddings."""
        x = select_rows(*batch.get_input_rows(self.items))
        x = x if self.item_features is None else self.item_features.add_to(x, batch.items)
        x = self.event_inputs.add_current_event(x * self.settings.dim**0.5, batch)
        return self.event_inputs.add_next_event(x, batch) if self.causal else x

    def task(self, batch: Batch, targets: Tensor, owners: Tensor, sampler: UniformSampler | None) -> Task:
        """Return a `Task` with the negatives that the loss needs.

        Args:
            batch: The packed histories.
            targets: [targets] item indices, `IGNORE` where there is no target.
            owners: [targets] index of each target's history.
            sampler: The sampler of negatives, or None for uniform sampling.
        """
        if self.settings.loss == "ce":
            return Task(batch, targets, None, None)
        sampler = sampler or UniformSampler(self.num_items)
        users = owners if batch.users is None else batch.users[owners]
        negatives = sampler(users[:1] if self.settings.shared_negatives else users, self.settings.negatives)
        return Task(batch, targets, negatives, sampler.log_q)

    def item_loss(self, hidden: Tensor, task: Task) -> Term:
        """Return the term of the configured `loss` for `hidden`, [targets, dim]: one state per target of `task`."""
        settings = self.settings
        if task.negatives is None:
            bias = self.item_bias
            features = self.item_features
            loss = chunked_cross_entropy(
                hidden,
                self.table,
                task.targets,
                bias=bias if bias is None or features is None else bias * features.trained.squeeze(1),
                label_smoothing=settings.label_smoothing,
                exclude_bits=task.batch.seen_bits,
            )
            return Term(loss, (task.targets != IGNORE).sum())
        id_embeddings, items, targets, negatives, log_q = task.batch.get_loss_rows(
            self.item_tables[-1], task.targets, task.negatives, task.log_q
        )
        table = self._compute_scoring_table(id_embeddings, items)
        if settings.loss == "sampled_softmax":
            if settings.popularity_bias and self.item_bias is not None:
                bias = select_rows(self.item_bias, items)
                log_q = -bias if log_q is None else log_q - bias
            loss = sampled_softmax(hidden, table, targets, negatives, log_q=log_q)
        else:
            # gBCE (Petrov & Macdonald 2023) reduces the positive's weight according to the negative sampling rate.
            sampling_rate = min(1.0, settings.negatives / max(self.num_items - 1, 1))
            weight = 1 - settings.gbce_t * (1 - sampling_rate) if settings.loss == "gbce" else 1.0
            loss = sampled_bce(hidden, table, targets, negatives, positive_weight=weight)
        return Term(loss, (targets != IGNORE).sum())
