"""A custom model: seqrec train events.csv --model examples.gru:GRU4Rec --layers 2"""

from torch import Tensor, nn

from seqrec.models import Batch, SequenceModel, setting


class GRU4Rec(SequenceModel):
    """After Hidasi et al., "Session-based Recommendations with Recurrent Neural Networks", ICLR 2016."""

    name = "gru4rec"

    class Settings(SequenceModel.Settings):
        layers: int = setting(1, "stacked GRU layers", ge=1)

    def add_layers(self) -> None:
        dim = self.settings.dim
        self.dropout = nn.Dropout(self.settings.dropout)
        self.gru = nn.GRU(dim, dim, self.settings.layers, batch_first=True)
        self.norm = nn.LayerNorm(dim)

    def encode(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        states, _ = self.gru(batch.pad(self.dropout(self.embed(batch))))
        return self.norm(batch.unpad(states, rows))
