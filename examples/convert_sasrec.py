"""Converts a plain PyTorch SASRec to seqrec's kernels. Two methods change, and the loss stays the same."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqrec.kernels import chunked_cross_entropy, flash_causal_attn


class PlainSASRec(nn.Module):
    """Histories are padded on the left with item 0."""

    def __init__(self, item_count: int, dim: int = 32, heads: int = 2, max_len: int = 50) -> None:
        super().__init__()
        self.heads = heads
        self.items = nn.Embedding(item_count + 1, dim)
        self.positions = nn.Embedding(max_len, dim)
        self.qkv = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))

    def forward(self, items: Tensor, targets: Tensor) -> Tensor:
        x = self.items(items) + self.positions.weight
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.compute_attention(q, k, v, items == 0).transpose(1, 2).flatten(2)
        return self.compute_loss(x + self.feed_forward(x), targets)

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor) -> Tensor:
        causal_mask = padding.new_ones(q.shape[2], q.shape[2]).tril()
        return F.scaled_dot_product_attention(q, k, v, attn_mask=causal_mask & ~padding[:, None, None, :])

    def compute_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy((hidden @ self.items.weight.T).flatten(0, 1), targets.flatten(), ignore_index=0)


class FastSASRec(PlainSASRec):
    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor) -> Tensor:
        return flash_causal_attn(q, k, v, key_padding_mask=padding)

    def compute_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return chunked_cross_entropy(hidden, self.items.weight, targets, ignore_index=0)


device = "cuda" if torch.cuda.is_available() else "cpu"
plain_model = PlainSASRec(200).to(device)
fast_model = FastSASRec(200).to(device)
fast_model.load_state_dict(plain_model.state_dict())

is_real = torch.arange(50) >= torch.tensor([[0], [20], [47]])
items, targets = (torch.randint(1, 201, (2, 3, 50)) * is_real).to(device)
plain_loss = plain_model(items, targets)
fast_loss = fast_model(items, targets)
print(f"plain {plain_loss.item():.5f}, seqrec {fast_loss.item():.5f}")
