"""Resolves a run's settings: the user's, and defaults that follow the model, the preset and the log."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..config.profile import LogProfile
from ..config.schema import reject_unused_settings
from ..config.settings import LOSS_DEFAULTS, Settings, make_run_settings_class
from ..errors import SeqrecError
from ..models import ModelChoice, SequenceModel, check_settings, find_model, get_class_path
from .statistics import DatasetStatistics

# Above this repeat rate, removing seen items would hide correct answers.
_MAX_REPEAT_RATE = 0.02
# Validation chooses `remove_seen` between these rates. Below, seen items cannot help. Above, removing them hides too
# many correct answers, even if a weak model scores a little higher that way.
_AMBIGUOUS_REPEAT_RATES = (0.005, 0.2)
_MIN_TIE_SHARE = 0.01
_WITHOUT_VALIDATION = {"epochs": 20, "patience": 0, "counts": False}
# Tokens per step. The default learning rates were chosen for batches up to the base size.
_MIN_TOKENS = 256
_BASE_TOKENS = 4096
_MAX_TOKENS_PER_PROCESS = 16_384
# Steps per epoch: of one process up to the base size, of one process beyond it, and the minimum for several.
_BASE_STEPS = 100
_LARGE_LOG_STEPS = 250
_MIN_STEPS = 50
_MAX_RATE_FACTOR = 2.0
_ROW_RATE_FACTOR = 2.0
# Shared negatives grow with the batch, so that an item is drawn equally often in an epoch.
_TOKENS_PER_NEGATIVE = 4
_NEGATIVES_MULTIPLE = 256


def resolve_settings(
    model: ModelChoice, preset: str, requested: Mapping[str, Any], statistics: DatasetStatistics, world_size: int = 1
) -> Settings:
    """Later sources win: derived values, the model's defaults, its preset, the log's statistics, and `requested`."""
    model_class = find_model(model)
    profile = statistics.profile
    requested = check_settings(model_class, requested)
    if preset == "paper":
        defaults = model_class.defaults(profile) | model_class.paper(profile)
        loss_defaults: Mapping[str, dict[str, Any]] = LOSS_DEFAULTS
    else:
        has_ties = profile.tie_share > _MIN_TIE_SHARE
        inputs = {"counts": True, "gaps": profile.timed, "next_visit": has_ties, "kinds": profile.kinds}
        defaults = inputs | model_class.defaults(profile)
        loss_defaults = model_class.loss_defaults
    defaults |= {} if statistics.can_validate else _WITHOUT_VALIDATION
    defaults |= {"time_unit": statistics.time_unit} | _get_seen_defaults(requested, statistics)
    values = check_settings(model_class, defaults) | requested
    values = loss_defaults.get(values.get("loss", ""), {}) | values
    if values.get("shared_negatives") and values.get("sampling") == "unseen":
        # These conflict, so the one that the user did not request changes.
        values |= ({"shared_negatives": False} if "sampling" in requested else {"sampling": "uniform"}) | requested
    draft = make_run_settings_class(model_class.Settings)(**values)
    learning_rate = draft.learning_rate
    mean_window = min(draft.max_len, profile.events / (profile.users + profile.events / draft.max_len / 2))
    if "batch_size" not in values:
        tokens, rate_factor = choose_batch_tokens(profile.events, world_size)
        values["batch_size"] = max(1, round(tokens / mean_window))
        values["learning_rate"] = requested.get("learning_rate", learning_rate * rate_factor)
    batch_tokens = values["batch_size"] * mean_window
    if preset != "paper" and profile.large_catalogue and values.get("loss") == "sampled_softmax":
        values |= _get_sampling_defaults(model_class, draft, batch_tokens / world_size) | requested
    settings = replace(draft, **_derive_defaults(model_class, draft, batch_tokens, profile) | values)
    _reject_unsupported(model_class, settings, requested, profile)
    if settings.update == "rows" and preset != "paper" and "row_rate_factor" not in values:
        # A rare row gets as many updates in a large batch as in a small one, so its rate does not follow the batch.
        return replace(settings, row_rate_factor=_ROW_RATE_FACTOR * learning_rate / settings.learning_rate)
    return settings


def _get_sampling_defaults(model_class: type[SequenceModel], draft: Settings, tokens: float) -> dict[str, Any]:
    """For the sampled softmax on a large catalogue. `tokens` is per process, since each draws its negatives."""
    # A custom model may compute its loss without the bias, which scoring would still add.
    values: dict[str, Any] = {"popularity_bias": get_class_path(model_class) is None}
    if draft.shared_negatives:
        negatives = _NEGATIVES_MULTIPLE * round(tokens / _TOKENS_PER_NEGATIVE / _NEGATIVES_MULTIPLE)
        values["negatives"] = max(draft.negatives, min(negatives, _MAX_TOKENS_PER_PROCESS // _TOKENS_PER_NEGATIVE))
    return values


def _is_remove_seen_ambiguous(requested: Mapping[str, Any], statistics: DatasetStatistics) -> bool:
    low, high = _AMBIGUOUS_REPEAT_RATES
    is_free = "remove_seen" not in requested and not requested.get("skip_seen")
    return is_free and statistics.can_validate and low < statistics.repeat_rate < high


def _get_seen_defaults(requested: Mapping[str, Any], statistics: DatasetStatistics) -> dict[str, bool]:
    remove_seen = bool(requested.get("skip_seen")) or statistics.repeat_rate <= _MAX_REPEAT_RATE
    is_ambiguous = _is_remove_seen_ambiguous(requested, statistics)
    return {"remove_seen": remove_seen} | ({"skip_seen": False} if is_ambiguous else {})


def should_validate_remove_seen(
    requested: Mapping[str, Any], statistics: DatasetStatistics, settings: Settings
) -> bool:
    # Under a sampled protocol a seen target is not a miss, so removing seen items would always look better.
    return _is_remove_seen_ambiguous(requested, statistics) and settings.protocol == "full"


def choose_batch_tokens(event_count: int, world_size: int) -> tuple[float, float]:
    """Return the tokens per step over all processes, and the factor of the learning rate that goes with them."""
    single = max(_MIN_TOKENS, min(event_count / _BASE_STEPS, _BASE_TOKENS), event_count / _LARGE_LOG_STEPS)
    single = min(single, _MAX_TOKENS_PER_PROCESS)
    tokens = max(single, min(single * world_size, event_count / _MIN_STEPS))
    # Adam's learning rate scales with the square root of the batch size.
    return tokens, min((tokens / min(single, _BASE_TOKENS)) ** 0.5, _MAX_RATE_FACTOR)


def _reject_unsupported(
    model_class: type[SequenceModel], settings: Settings, requested: Mapping[str, Any], profile: LogProfile
) -> None:
    reject_unused_settings(requested, model_class.get_unused_settings(settings))
    if settings.skip_seen and not model_class.causal:
        raise SeqrecError(f"skip_seen needs a causal model, and {model_class.__name__} is not one.")
    if settings.update == "rows" and not model_class.row_updates:
        raise SeqrecError(f"update 'rows' cannot train {model_class.__name__}: it reads the whole item table.")
    if not profile.timed:
        names = [*settings.time_dependent_settings, *(["time_unit"] if requested.get("time_unit") else [])]
        reject_unused_settings(names, dict.fromkeys(names, "the log has no times"))


def _derive_defaults(
    model_class: type[SequenceModel], draft: Settings, batch_tokens: float, profile: LogProfile
) -> dict[str, Any]:
    """Return the defaults that depend on other settings."""
    rows_per_step = batch_tokens * (2 + (0 if draft.shared_negatives else draft.negatives))
    can_update_rows = model_class.row_updates and draft.loss != "ce" and draft.tied
    is_sparse = profile.large_catalogue and rows_per_step < profile.items / 2
    skipping_helps = profile.long_histories and not profile.large_catalogue and profile.repeat_rate <= _MAX_REPEAT_RATE
    return {
        "update": "rows" if can_update_rows and is_sparse else "dense",
        "skip_seen": model_class.causal and draft.can_skip_seen and skipping_helps,
    }
