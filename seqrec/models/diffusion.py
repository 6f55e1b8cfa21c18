"""Diffusion on selected tokens of a history, conditioned on the remaining clean tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..batching.batch import Batch, TokenSelection
from .encoder import Encoder
from .layers import Linear, select_rows
from .rotary import compute_frequencies


class NoisedSubset(NamedTuple):
    """Selected tokens, with Gaussian noise for each."""

    chosen: TokenSelection
    noise: Tensor  # [capacity, dim]

    @classmethod
    def draw(cls, batch: Batch, ratio: float, dim: int) -> "NoisedSubset":
        chosen = batch.choose_tokens(ratio)
        return cls(chosen, torch.randn(chosen.rows.shape[0], dim, device=chosen.rows.device))

    def gather(self, x: Tensor) -> Tensor:
        return select_rows(x, self.chosen.rows)

    def scatter(self, destination: Tensor, values: Tensor) -> Tensor:
        """Return a copy of `destination`, [tokens, ...], with `values`, [capacity, ...], at the selected tokens."""
        mask = self.chosen.mask.view(-1, *[1] * (values.dim() - 1))
        return torch.where(mask, select_rows(values, self.chosen.list_indices), destination)


def compute_cumulative_alphas(step_count: int) -> Tensor:
    """The square-root schedule of Li et al., "Diffusion-LM", 2022."""
    curve = 1 - (torch.arange(step_count + 1, dtype=torch.float64) / step_count + 1e-4).sqrt()
    return (curve[1:] / curve[:-1]).clamp(0.001, 1).cumprod(0)


class Diffusion(nn.Module):
    """A state noised to step t is signal_scale[t] * clean + noise_scale[t] * noise."""

    levels: Tensor  # [step_count, 2]: signal scale and noise scale
    time_sinusoids: Tensor  # [step_count, dim rounded up to even]
    reverse_sinusoids: Tensor  # the rows of `time_sinusoids` for the reverse process

    def __init__(self, dim: int, step_count: int, pass_count: int, make_denoiser: Callable[[], Encoder]) -> None:
        super().__init__()
        alphas = compute_cumulative_alphas(step_count)
        angles = torch.arange(step_count).unsqueeze(1) * compute_frequencies((dim + 1) // 2, 10_000)
        levels = torch.stack([alphas, 1 - alphas], 1).sqrt()
        sinusoids = torch.cat([angles.cos(), angles.sin()], 1).float()
        reverse_timesteps = [step_count * (pass_count - index) // pass_count - 1 for index in range(pass_count)]
        self.reverse_levels = levels[reverse_timesteps].tolist()
        self.register_buffer("levels", levels.float(), persistent=False)
        self.register_buffer("time_sinusoids", sinusoids, persistent=False)
        self.register_buffer("reverse_sinusoids", sinusoids[reverse_timesteps], persistent=False)
        # The keys are those of saved models: the indices in a Sequential with an activation between the layers.
        self.time = nn.ModuleDict({"0": Linear(sinusoids.shape[1], 2 * dim), "2": Linear(2 * dim, dim)})
        self.denoiser = make_denoiser()
        # Added to the noised tokens, so that the denoiser can identify them.
        self.marker = nn.Parameter(torch.zeros(dim))

    def predict(self, states: Tensor, batch: Batch, subset: NoisedSubset, clean: Tensor, timesteps: Tensor) -> Tensor:
        """Noise `clean`, the subset's states, to each history's step in `timesteps`, and return the denoised states."""
        signal_scale, noise_scale = self.levels[timesteps[subset.gather(batch.owners)]].chunk(2, 1)
        marked = torch.addcmul(self.marker, noise_scale, subset.noise).addcmul(signal_scale, clean)
        time = select_rows(self._embed_time(self.time_sinusoids[timesteps]), batch.owners)
        return self.denoiser(subset.scatter(states, marked) + time, batch, subset.chosen.rows)

    def generate(self, states: Tensor, batch: Batch, subset: NoisedSubset) -> Tensor:
        """Noise the subset to the last step, then run the reverse process on a strided schedule (DDIM)."""
        levels = self.reverse_levels
        noisy = (subset.noise * levels[0][1]).add_(subset.gather(states), alpha=levels[0][0])
        for step, time in enumerate(self._embed_time(self.reverse_sinusoids)):
            clean = self.denoiser(subset.scatter(states, noisy + self.marker).add_(time), batch, subset.chosen.rows)
            if step + 1 < len(levels):
                # Rescale the implied noise, (noisy - signal_scale * clean) / noise_scale, to the next step's levels.
                (signal_scale, noise_scale), (next_signal_scale, next_noise_scale) = levels[step : step + 2]
                clean_weight = next_signal_scale - signal_scale * next_noise_scale / noise_scale
                noisy.mul_(next_noise_scale / noise_scale).add_(clean, alpha=clean_weight)
        return clean

    def _embed_time(self, sinusoids: Tensor) -> Tensor:
        return self.time["2"](self.time["0"](sinusoids), activation="silu")
