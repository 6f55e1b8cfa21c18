"""The settings of every model and of a run. Model-specific settings are declared in the model's file."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal

from .schema import Schema, setting

EVALUATION_SETTINGS = ("split", "holdout", "test_from", "protocol", "cutoffs", "remove_seen", "seed")
CUT_SETTINGS = ("holdout", "validation_from", "test_from")
DEVICE_SETTINGS = ("device", "backend", "precision", "cuda_graph", "compile")
PRESETS = ("default", "paper")


def normalize_event_type(event_type: object) -> str:
    """Return the canonical name: `View` and `view` are the same type, and so are the ratings 4 and 4.0."""
    return re.sub(r"^(-?\d+)(?:[.,]0*|[.,](\d+?)0*)$", r"\1.\2", str(event_type).strip().casefold()).rstrip(".")


class ModelSettings(Schema):
    """Settings of the item table, the event inputs and the loss."""

    max_len: int = setting(200, "maximum number of events in the model's input", ge=2, le=65_536)
    dim: int = setting(64, "width of the embeddings", ge=1, le=512)
    tied: bool = setting(True, "score items with the input embeddings")
    dropout: float = setting(0.2, "dropout on the input and on each branch", ge=0, lt=1)
    gaps: bool = setting(False, "read the time since the user's previous event")
    request_time: bool = setting(False, "also read the time of the event to predict")
    next_visit: bool = setting(False, "also read whether the event to predict starts a new visit")
    time_unit: float = setting(0.0, "length of a second in the log's time units; 0 for dates and Unix times", ge=0)
    kinds: tuple[str, ...] = setting((), "event types to embed separately")
    target_kinds: tuple[str, ...] = setting((), "event types to predict; all if empty")
    loss: Literal["ce", "bce", "gbce", "sampled_softmax"] = setting("ce", "training loss")
    label_smoothing: float = setting(0.0, "label smoothing of the ce loss", ge=0, lt=1)
    negatives: int = setting(1, "number of negatives of a sampled loss", ge=1, le=2**20)
    shared_negatives: bool = setting(False, "draw one set of negatives for the whole batch")
    popularity_bias: bool = setting(False, "add each item's log event count to its score; sampled_softmax only")
    gbce_t: float = setting(0.75, "calibration of the gbce loss", ge=0, le=1)

    @classmethod
    def check(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(values)
        for name in ("kinds", "target_kinds"):
            if values.get(name) is not None:
                # Accept a single event type as well as a list, and numbers as well as strings.
                event_types = values[name] if isinstance(values[name], list | tuple) else [values[name]]
                values[name] = list(dict.fromkeys(map(normalize_event_type, event_types)))
        return super().check(values)

    @property
    def time_dependent_settings(self) -> list[str]:
        """The enabled settings that need a log with timestamps."""
        return [name for name in ("gaps", "request_time", "next_visit") if getattr(self, name)]

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.label_smoothing > 0 and self.loss != "ce":
            yield f"label_smoothing needs the ce loss, not {self.loss}."
        if self.popularity_bias and self.loss != "sampled_softmax":
            yield f"popularity_bias needs the sampled_softmax loss, not {self.loss}."

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if self.loss == "ce":
            idle |= dict.fromkeys(
                ("negatives", "shared_negatives", "sampling"), "the loss is ce, which draws no negatives"
            )
        if self.loss != "gbce":
            idle["gbce_t"] = f"the loss is {self.loss}, not gbce"
        return idle


# Default settings by loss.
LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gbce": {"negatives": 256},
    "sampled_softmax": {"negatives": 1024, "shared_negatives": True, "sampling": "popularity"},
}


class Settings(ModelSettings):
    """Settings of a run: model, training and evaluation. `make_run_settings_class` adds the model-specific ones."""

    epochs: int = setting(200, "maximum number of epochs", ge=1)
    patience: int = setting(8, "stop after this many validations with no gain beyond noise; 0 never stops", ge=0)
    validate_every: int = setting(1, "epochs between validations", ge=1)
    batch_size: int = setting(128, "windows per step, over all processes", ge=1, le=2**20)
    windows: Literal["all", "newest"] = setting(
        "all", "train on all of a long history, or on its newest max_len events"
    )
    learning_rate: float = setting(2e-3, "AdamW's learning rate", gt=0)
    beta2: float = setting(0.98, "AdamW's second-moment decay", ge=0, lt=1)
    weight_decay: float = setting(0.05, "AdamW's decay of matrices and tables", ge=0)
    averaging: float = setting(3.0, "maximum span of the weights' moving average, in epochs; 0 disables it", ge=0)
    sampling: Literal["uniform", "popularity", "unseen"] = setting(
        "uniform", "how negatives are drawn; unseen avoids the user's items"
    )
    skip_seen: bool = setting(False, "also exclude a user's earlier items from the training softmax")
    update: Literal["dense", "rows"] = setting(
        "dense", "update the whole item table each step, or only the rows it used"
    )
    row_rate_factor: float = setting(1.0, "learning rate of update rows, as a multiple of learning_rate", gt=0)
    counts: bool = setting(False, "add co-occurrence features: item co-occurrence, repeats and recent popularity")
    text_model: str = setting(
        "sentence-transformers/all-MiniLM-L6-v2", "the sentence-embedding model for the items' text, or none"
    )
    seed: int = setting(0, "random seed", ge=0, le=2**63 - 1)
    split: Literal["last_visit", "leave_one_out", "time"] = setting(
        "last_visit", "hold out each user's last visits, each user's last events, or all after a time"
    )
    holdout: float = setting(0.1, "time split: fraction of events in each of validation and test", ge=1e-6, le=0.45)
    validation_from: str = setting("", "time split: the date or time at which the validation period starts")
    test_from: str = setting("", "time split: the date or time at which the test period starts")
    protocol: Literal["full", "uniform100", "popularity100"] = setting(
        "full", "rank against all items, or against 100 sampled ones"
    )
    cutoffs: tuple[int, ...] = setting(
        (1, 5, 10, 20), "the k of HR, recall, NDCG and MRR; 10 is always included", ge=1, le=10_000
    )
    remove_seen: bool = setting(True, "exclude a user's earlier items from rankings")
    device: str = setting("auto", "cpu, cuda, cuda:1, mps, or auto")
    backend: Literal["auto", "triton", "torch"] = setting("auto", "implementation of the ops")
    precision: Literal["auto", "float32", "bfloat16"] = setting("auto", "arithmetic of training; weights stay float32")
    cuda_graph: bool = setting(True, "replay the step as a CUDA graph, with the Triton kernels on a GPU")
    compile: bool = setting(False, "fuse the step with torch.compile")

    @classmethod
    def check(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        # The split times are stored as strings, and may be given as dates or numbers.
        times = {name: str(values[name]) for name in ("validation_from", "test_from") if values.get(name) is not None}
        device = {"device": str(values["device"])} if hasattr(values.get("device"), "type") else {}  # a torch.device
        checked = super().check({**values, **times, **device})
        if "cutoffs" in checked:
            checked["cutoffs"] = tuple(sorted({10, *checked["cutoffs"]}))
        return checked

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.update == "rows" and self.loss == "ce":
            yield "update 'rows' needs a sampled loss: ce uses every row."
        if self.update == "rows" and not self.tied:
            yield "update 'rows' needs a tied table; got tied=False."
        if self.skip_seen and not self.can_skip_seen:
            yield (
                "skip_seen needs the ce loss, remove_seen and no label_smoothing; got "
                f"loss={self.loss!r}, remove_seen={self.remove_seen}, label_smoothing={self.label_smoothing}."
            )
        if self.sampling == "unseen" and self.shared_negatives:
            yield "sampling 'unseen' cannot have shared_negatives=True."

    def idle(self) -> dict[str, str]:
        idle = super().idle()
        if self.update != "rows":
            idle["row_rate_factor"] = "update is dense, not rows"
        if self.split != "time":
            idle |= dict.fromkeys(CUT_SETTINGS, f"the split is {self.split}, not time")
        elif self.validation_from and self.test_from:
            idle["holdout"] = "validation_from and test_from define both periods"
        return idle

    @property
    def can_skip_seen(self) -> bool:
        return self.loss == "ce" and self.remove_seen and self.label_smoothing == 0


@cache
def make_run_settings_class(model_settings_class: type[ModelSettings]) -> type[Settings]:
    """Return a class with both the run's settings and the model's."""

    def reduce_for_pickle(settings: Settings) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _unpickle_settings, (model_settings_class, vars(settings))

    return type("Settings", (model_settings_class, Settings), {"__reduce__": reduce_for_pickle})


def _unpickle_settings(model_settings_class: type, values: dict[str, Any]) -> Settings:
    return make_run_settings_class(model_settings_class)(**values)
