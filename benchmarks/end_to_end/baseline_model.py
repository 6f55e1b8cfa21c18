"""The native PyTorch model of the training baselines: the layers and the loss, for any layout of the tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .adapters import Settings

Attend = Callable[[Tensor], Tensor]  # from [..., 3, heads, head_dim] to [..., heads, head_dim]


class _Block(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        dim = settings.dim
        self.heads = settings.heads
        self.qkv = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.output = nn.Sequential(nn.Linear(dim, dim), nn.Dropout(settings.dropout))
        mlp_dim = settings.ff_ratio * dim
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, mlp_dim), nn.GELU(), nn.Linear(mlp_dim, dim), nn.Dropout(settings.dropout)
        )

    def project_qkv(self, x: Tensor) -> Tensor:
        return self.qkv(x).unflatten(-1, (3, self.heads, -1))

    def apply_output_and_mlp(self, x: Tensor, attention_output: Tensor) -> Tensor:
        x = x + self.output(attention_output.flatten(-2))
        return x + self.feed_forward(x)


class BaselineModel(nn.Module):
    """SASRec if causal, else BERT4Rec, whose mask token is the item table's last row."""

    def __init__(self, settings: Settings, item_count: int, causal: bool) -> None:
        super().__init__()
        self.causal = causal
        dim = settings.dim
        self.items = nn.Embedding(item_count + (not causal), dim)
        self.positions = nn.Embedding(settings.max_len, dim)
        self.dropout = nn.Dropout(settings.dropout)
        self.norm = nn.LayerNorm(dim)
        self.blocks = nn.ModuleList(_Block(settings) for _ in range(settings.blocks))
        self.head = nn.Identity() if causal else nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.LayerNorm(dim))
        self.bias = None if causal else nn.Parameter(torch.zeros(item_count + 1))
        for table in (self.items, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def compile_methods(self, compiler: Callable) -> None:
        """Compile everything except attention, whose shapes may change in every step."""
        for module, names in (
            (self, ("embed_items", "apply_head", "compute_loss_sum")),
            *((block, ("project_qkv", "apply_output_and_mlp")) for block in self.blocks),
        ):
            for name in names:
                setattr(module, name, compiler(getattr(module, name)))

    def embed_items(self, items: Tensor, ages: Tensor) -> Tensor:
        return self.dropout(self.items(items) * self.items.embedding_dim**0.5 + self.positions(ages))

    def apply_head(self, x: Tensor, scored_rows: Tensor | None) -> Tensor:
        return self.head(self.norm(x if scored_rows is None else x.flatten(0, -2).index_select(0, scored_rows)))

    def forward(self, items: Tensor, ages: Tensor, scored_rows: Tensor | None, attend: Attend) -> Tensor:
        """Return the hidden states of `scored_rows`, or of all tokens if it is None."""
        x = self.embed_items(items, ages)
        for block in self.blocks:
            x = block.apply_output_and_mlp(x, attend(block.project_qkv(x)))
        return self.apply_head(x, scored_rows)

    def compute_loss_sum(self, hidden: Tensor, table: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, table, self.bias), targets, reduction="sum")
