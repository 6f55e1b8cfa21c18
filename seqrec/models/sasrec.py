"""SASRec: Kang & McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018."""

from typing import Any

from ..config.profile import LogProfile
from .transformer import PAPER_SETTINGS, Transformer

_WIDE_MODEL_MIN_EVENTS = 500_000
# BCE against one negative from outside the user's items, on each history's newest events.
PAPER_TRAINING: dict[str, Any] = {"loss": "bce", "sampling": "unseen", "windows": "newest", "validate_every": 5}


class SASRec(Transformer):
    """Causal attention, trained to predict the next item at every position. Takes the arguments of `SequenceModel`."""

    name = "sasrec"

    @classmethod
    def defaults(cls, log: LogProfile | None) -> dict[str, Any]:
        values = super().defaults(log)
        if log and not log.long_histories:
            values["positions"] = "learned"
        elif log and log.events >= _WIDE_MODEL_MIN_EVENTS and not log.large_catalogue:
            values["dim"] = 128
        return values

    @classmethod
    def paper(cls, log: LogProfile) -> dict[str, Any]:
        """Return the authors' MovieLens settings for long histories, and their Amazon settings for short ones."""
        dropout = 0.2 if log.long_histories else 0.5
        shape = {"block": "original", "dim": 50, "heads": 1, "ff_ratio": 1}
        training = {"batch_size": 128, "epochs": 200, "dropout": dropout, "attention_dropout": dropout}
        return PAPER_SETTINGS | PAPER_TRAINING | shape | training
