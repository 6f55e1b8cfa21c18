"""The part of an item's embedding that comes from its features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.features import ItemFeatures
from ..kernels import fused_linear
from .layers import select_rows


class FeatureEmbedding(nn.Module):
    """A weighted sum of the embeddings of an item's tags, plus a projection of its vector."""

    tags: Tensor
    shares: Tensor
    vectors: Tensor
    trained: Tensor  # [items, 1]: 1 where an item has training events

    def __init__(self, features: ItemFeatures, dim: int) -> None:
        super().__init__()
        for name in ("tags", "shares", "vectors"):
            self.register_buffer(name, torch.from_numpy(getattr(features, name)), persistent=False)
        self.register_buffer("trained", torch.ones(len(features.tags), 1))
        vector_dim = features.vectors.shape[1]
        self.tag_table = nn.Parameter(torch.zeros(features.tag_count, dim)) if features.tag_count else None
        self.projection = nn.Parameter(torch.zeros(dim, vector_dim)) if vector_dim else None

    def add_to(self, embeddings: Tensor, items: Tensor | None) -> Tensor:
        """Add the feature embeddings to `embeddings`, the rows of `items`, or of all items if `items` is None."""
        if self.tag_table is not None:
            tags = select_rows(self.tags, items)
            shares = select_rows(self.shares, items)
            embeddings = embeddings + F.embedding_bag(tags, self.tag_table, mode="sum", per_sample_weights=shares)
        if self.projection is not None:
            embeddings = embeddings + fused_linear(select_rows(self.vectors, items), self.projection)
        return embeddings
