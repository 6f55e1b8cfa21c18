"""Run by test_gpu_safeguards.py under torchrun: graphed bfloat16 steps over NCCL."""

import os
import sys
from pathlib import Path

import pytest
import torch
from logs import make_cyclic_log, make_recommender

from seqrec.training.trainer import Trainer

recommender = make_recommender(epochs=10, patience=0, averaging=0)
train_epoch = Trainer.train_epoch
weights = {}


def interrupt_third_epoch(trainer, epoch, on_step):
    if epoch == 3:
        raise KeyboardInterrupt
    return train_epoch(trainer, epoch, on_step)


if sys.argv[2] == "interrupted":
    Trainer.train_epoch = interrupt_third_epoch
    with pytest.raises(KeyboardInterrupt):
        recommender.fit(make_cyclic_log(400), refit=False)
else:
    assert recommender.fit(make_cyclic_log(400), refit=False).metrics["test"]["hr@5"] > 0.9
    weights = recommender.model.state_dict()
torch.save(weights, Path(sys.argv[1]) / f"done-{os.environ['RANK']}")
