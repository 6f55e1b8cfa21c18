"""The two baseline trainers implement one model, so a baseline that skipped work would fail here."""

from dataclasses import replace

import pytest
import torch

from .adapters import make_settings, make_trainer
from .baseline_trainers import PaddedTrainer, UnpaddedTrainer
from .logs import generate_log


@pytest.mark.parametrize("model", ["sasrec", "bert4rec"])
def test_unpadded_trainer_matches_padded_loss_and_gradients(model, options):
    log = generate_log("ml-1m", 12, 20_000, 90)
    settings = make_settings(options, model, log, max_len=70, batch_size=12, dropout=0.0)
    if model == "bert4rec":
        settings = replace(settings, mask_ratio=1.0)
    windows = make_trainer(model, settings, log).windows

    def compute_loss_and_gradients(trainer_class):
        torch.manual_seed(0)
        causal = model == "sasrec"
        trainer = trainer_class(replace(settings, learning_rate=1e-30), log.num_items, causal, windows, None)
        loss = trainer.run_eager_step().item()
        return loss, torch.cat([parameter.grad.flatten() for parameter in trainer.model.parameters()])

    expected_loss, expected_grads = compute_loss_and_gradients(PaddedTrainer)
    loss, grads = compute_loss_and_gradients(UnpaddedTrainer)
    assert loss == pytest.approx(expected_loss, rel=1e-2)
    assert (grads - expected_grads).norm() < 0.03 * expected_grads.norm()
