"""Reference models on padded batches, in float64, computed from a dict of weights. They share no code with seqrec."""

import math

import oracles
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


class PaddedReference:
    def __init__(self, model, batch):
        self.settings = model.settings
        self.weights = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
        self.table = self.weights.get("scored_items", self.weights["items"])
        self.lengths = batch.lengths
        self.padding = torch.arange(self.lengths.max(), device=self.lengths.device) >= self.lengths[:, None]

    def pad(self, tokens, fill=0, copies=1):
        lengths = self.lengths.tolist() * copies
        return pad_sequence(list(tokens[: sum(lengths)].split(lengths)), batch_first=True, padding_value=fill)

    def scatter_subset(self, subset, copies=1):
        """Return the padded mask of the selected tokens, and their noise."""
        (mask, _, rows, used), noise = subset
        noise = noise.new_zeros(len(mask), noise.shape[1]).index_copy(0, rows[used], noise[used])
        return self.pad(mask, copies=copies), self.pad(noise, copies=copies)

    def apply_linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def apply_norm(self, name, x):
        return F.layer_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def rotate(self, x, ages):
        half = x.shape[-1] // 2
        angles = ages[:, None, :, None] * 1000 ** -(torch.arange(half, device=x.device).double() / half)
        rotated = torch.complex(x[..., :half], x[..., -half:]) * torch.exp(1j * angles)
        return torch.cat([rotated.real, x[..., half:-half], rotated.imag], -1)

    def attend(self, name, queries, source, padding, ages, causal):
        parts = (
            self.apply_linear(f"{name}.{part}", x)
            for part, x in (("query", queries), ("key", source), ("value", source))
        )
        q, k, v = (x.unflatten(2, (self.settings.heads, -1)).transpose(1, 2) for x in parts)
        if self.settings.positions == "rotary":
            q = self.rotate(q, ages)
            k = self.rotate(k, ages)
        return oracles.attention(q, k, v, causal=causal, padding=padding).transpose(1, 2).flatten(2)

    def encode(self, name, x, padding, causal, blocks):
        block_style = self.settings.block
        residual_scale = float(self.settings.residuals)
        ages = ((~padding).sum(1, keepdim=True) - 1 - torch.arange(padding.shape[1], device=x.device)).clamp(min=0)
        if self.settings.positions == "learned":
            x = x + self.weights[f"{name}.positions.weight"][ages]
        x = self.apply_norm(f"{name}.norm", x) if block_style == "post_norm" else x
        for block in (f"{name}.blocks.{index}" for index in range(blocks)):
            attention_norm = f"{block}.attention_norm"
            feed_forward_norm = f"{block}.feed_forward_norm"

            def apply_feed_forward(y, block=block):
                return self.apply_linear(
                    f"{block}.contract",
                    (F.relu if block_style == "original" else F.gelu)(self.apply_linear(f"{block}.expand", y)),
                )

            if block_style == "original":
                normed = self.apply_norm(attention_norm, x)
                x = self.apply_norm(
                    feed_forward_norm, residual_scale * normed + self.attend(block, normed, x, padding, ages, causal)
                )
                x = residual_scale * x + apply_feed_forward(x)
            elif block_style == "pre_norm":
                normed = self.apply_norm(attention_norm, x)
                x = residual_scale * x + self.apply_linear(
                    f"{block}.output", self.attend(block, normed, normed, padding, ages, causal)
                )
                x = residual_scale * x + apply_feed_forward(self.apply_norm(feed_forward_norm, x))
            else:
                x = self.apply_norm(
                    attention_norm,
                    residual_scale * x
                    + self.apply_linear(f"{block}.output", self.attend(block, x, x, padding, ages, causal)),
                )
                x = self.apply_norm(feed_forward_norm, residual_scale * x + apply_feed_forward(x))
        return x if block_style == "post_norm" else self.apply_norm(f"{name}.norm", x)

    def compute_causal_states(self, items, padding):
        x = self.weights["items"][items] * math.sqrt(self.settings.dim)
        return self.encode("encoder", x, padding, True, self.settings.blocks)

    def compute_hstu_loss(self, task):
        settings = self.settings
        weights = self.weights
        fields = task.batch.fields
        x = weights["items"][self.pad(task.batch.items)] * math.sqrt(settings.dim)
        positions = torch.arange(x.shape[1], device=x.device)
        x = x + weights["positions"][positions]
        distances = positions[:, None] - positions
        for block in (f"blocks.{index}" for index in range(settings.blocks)):
            u, *vqk = F.silu(F.layer_norm(x, x.shape[-1:], eps=1e-6) @ weights[f"{block}.uvqk"].T).chunk(4, 2)
            v, q, k = (part.unflatten(2, (settings.heads, -1)).transpose(1, 2) for part in vqk)
            scores = q @ k.mT + weights[f"{block}.by_distance"][0, distances + settings.max_len - 1]
            if settings.time_bias:
                query_times = self.pad(fields["next_seconds" if settings.request_time else "seconds"])
                gaps = (query_times[:, None, :, None] - self.pad(fields["seconds"])[:, None, None]).abs().clamp(min=1)
                scores = scores + weights[f"{block}.by_gap"][0, (gaps.double().log() / 0.301).long().clamp(max=128)]
            attended = (F.silu(scores) / settings.max_len * (distances >= 0) @ v).transpose(1, 2).flatten(2)
            x = x + self.apply_linear(f"{block}.output", u * F.layer_norm(attended, x.shape[-1:], eps=1e-6))
        cosines = F.normalize(x, dim=2) @ F.normalize(self.table, dim=1).T
        return F.cross_entropy(cosines.mT / settings.temperature, self.pad(task.targets, -100))

    def compute_sasrec_loss(self, task):
        states = self.compute_causal_states(self.pad(task.batch.items), self.padding)
        targets = self.pad(task.targets, -100)
        if self.settings.loss == "ce":
            return oracles.cross_entropy(states, self.table, targets, label_smoothing=self.settings.label_smoothing)
        negatives = task.negatives[None] if self.settings.shared_negatives else self.pad(task.negatives)
        if self.settings.loss == "sampled_softmax":
            return oracles.sampled_softmax(states, self.table, targets, negatives, log_q=task.log_q)
        weight = 1 - 0.75 * (1 - negatives.shape[-1] / (len(self.table) - 1)) if self.settings.loss == "gbce" else 1
        return oracles.sampled_bce(states, self.table, targets, negatives, positive_weight=weight)

    def compute_bert4rec_loss(self, task):
        items = self.pad(task.batch.items)
        masked = self.pad(task.masked)
        extended_table = torch.cat([self.weights["items"], self.weights["mask"]])
        x = extended_table[items.masked_fill(masked, len(self.table))] * math.sqrt(self.settings.dim)
        states = self.encode("encoder", x, self.padding, False, self.settings.blocks)
        states = self.apply_norm("head.2", F.gelu(self.apply_linear("head.0", states)))
        return F.cross_entropy(states[masked] @ self.table.T + self.weights["item_bias"], items[masked])

    def denoise(self, states, padding, chosen, noisy, times):
        half = self.settings.dim // 2
        angles = times[:, None] * 10_000 ** -(torch.arange(half, device=times.device).double() / half)
        time = self.apply_linear(
            "diffusion.time.2",
            F.silu(self.apply_linear("diffusion.time.0", torch.cat([angles.cos(), angles.sin()], 1))),
        )
        x = torch.where(chosen[..., None], noisy + self.weights["diffusion.marker"], states) + time[:, None]
        return self.encode("diffusion.denoiser", x, padding, False, self.settings.denoiser_blocks)

    def compute_cadirec_loss(self, task):
        settings = self.settings
        items = self.pad(task.batch.items)
        steps = settings.diffusion_steps
        states = self.compute_causal_states(items, self.padding)
        curve = [1 - math.sqrt(t / steps + 1e-4) for t in range(steps + 1)]
        alphas = states.new_tensor([1 - min(1 - curve[t + 1] / curve[t], 0.999) for t in range(steps)]).cumprod(0)

        chosen, noise = self.scatter_subset(task.noised)
        alpha = alphas[task.timesteps, None, None]
        predicted = self.denoise(
            states, self.padding, chosen, alpha.sqrt() * states + (1 - alpha).sqrt() * noise, task.timesteps
        )
        bound = F.mse_loss(predicted[chosen], states[chosen]) + F.cross_entropy(
            predicted[chosen] @ self.table.T, items[chosen]
        )

        chosen, noise = self.scatter_subset(task.replaced, 2)
        doubled_states = states.detach().repeat(2, 1, 1)
        padding = self.padding.repeat(2, 1)
        x = alphas[-1].sqrt() * doubled_states + (1 - alphas[-1]).sqrt() * noise
        stride = steps // settings.reverse_steps
        for t in range(steps - 1, -1, -stride):
            clean = self.denoise(doubled_states, padding, chosen, x, task.timesteps.new_full((len(doubled_states),), t))
            alpha = alphas[t]
            previous_alpha = alphas[max(t - stride, 0)]
            x = (
                previous_alpha.sqrt() * clean
                + (1 - previous_alpha).sqrt() * (x - alpha.sqrt() * clean) / (1 - alpha).sqrt()
            )
        views = torch.where(chosen, (clean @ self.table.T).argmax(-1), items.repeat(2, 1))

        lengths = self.lengths.repeat(2)
        last_states = self.compute_causal_states(views, padding)[torch.arange(len(views)), lengths - 1][lengths > 0]
        similarity = (last_states @ last_states.T / settings.temperature).masked_fill(
            torch.eye(len(last_states), device=last_states.device) > 0, -torch.inf
        )
        contrast = F.cross_entropy(
            similarity, torch.arange(len(last_states), device=last_states.device).roll(len(last_states) // 2)
        )
        return self.compute_sasrec_loss(task) + settings.contrast_weight * contrast + settings.diffusion_weight * bound
