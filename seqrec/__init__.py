"""Sequential recommendation on hand-written Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .data.interactions import Interactions
    from .data.reading import read_interactions, read_items
    from .errors import SeqrecError
    from .recommender import Recommender

__all__ = ["Interactions", "Recommender", "SeqrecError", "read_interactions", "read_items"]
__version__ = "0.1.0"

# Loaded on first use, so that `seqrec.kernels` needs no data library and `seqrec --help` no torch.
_MODULES = {
    "Interactions": ".data.interactions",
    "Recommender": ".recommender",
    "SeqrecError": ".errors",
    "read_interactions": ".data.reading",
    "read_items": ".data.reading",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'seqrec' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
