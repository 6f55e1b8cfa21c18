"""Embed the items' text with a Sentence Transformers model."""

import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import SeqrecError

_MAX_CHARACTERS = 10_000


def get_text_unavailable_reason(text_model: str) -> str:
    """Return why text cannot be embedded, or an empty string."""
    if text_model.lower() in ("", "none"):
        return "text_model is none"
    return "" if find_spec("sentence_transformers") else 'it needs an optional package: pip install "seqrec[text]"'


def embed_texts(texts: pa.ChunkedArray, text_model: str) -> NDArray[np.float32]:
    """Return `[texts, width]` embeddings, with NaN for an empty text."""
    search_path = sys.path.copy()
    # In a checkout's root, Transformers would import our `kernels` directory as Hugging Face's package of that name.
    sys.path[:] = [entry for entry in search_path if not Path(entry, "kernels", "common", "tiles.json").exists()]
    try:
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(text_model)
    except (OSError, ValueError) as error:
        hint = "Set text_model to another model or a directory, or to none to skip the text."
        raise SeqrecError(f"Cannot load the text model {text_model!r}: {str(error)[:300]} {hint}") from error
    finally:
        sys.path[:] = search_path
    encoded = texts.dictionary_encode().combine_chunks()
    distinct = pc.utf8_slice_codeunits(encoded.dictionary, 0, _MAX_CHARACTERS).to_pylist()
    vectors = np.array(encoder.encode(distinct, show_progress_bar=False), np.float32)
    vectors[[not text for text in distinct]] = np.nan
    return vectors[encoded.indices.to_numpy()]
