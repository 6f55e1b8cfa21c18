"""Times RecTools. It may run in a separate environment, so it does not import seqrec.

python rectools_worker.py EVENTS.npz OPTIONS_AS_JSON    prints the seconds of an epoch, or of recommending to all
"""

import json
import sys
import time

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from rectools.dataset import Dataset
from rectools.models import BERT4RecModel, SASRecModel

options = json.loads(sys.argv[2])
events = np.load(sys.argv[1])
IS_GPU = options["device"].startswith("cuda")


def read_clock() -> float:
    if IS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class EpochTimer(Callback):
    """Excludes the first step as warm-up, and substitutes the mean time of the other steps."""

    def on_fit_start(self, trainer, module):
        # RecTools has one rate for all dropout, and the other implementations have no attention dropout.
        for layer in module.modules():
            if isinstance(layer, torch.nn.MultiheadAttention):
                layer.dropout = 0.0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 0:
            self.start_time = read_clock()

    def on_train_epoch_end(self, trainer, module):
        # A class attribute, because RecTools trains with a copy of this object.
        EpochTimer.seconds = (
            (read_clock() - self.start_time) * trainer.num_training_batches / max(trainer.num_training_batches - 1, 1)
        )


frame = pd.DataFrame({"user_id": events["users"], "item_id": events["items"], "weight": 1.0})
dataset = Dataset.construct(frame.assign(datetime=pd.to_datetime(frame.index, unit="s")))
trainer = Trainer(
    max_epochs=1,
    limit_train_batches=2 if options["job"] == "recommend" else None,
    accelerator="gpu" if IS_GPU else "cpu",
    devices=1,
    precision="bf16-mixed" if options["precision"] == "bfloat16" else 32,
    callbacks=[EpochTimer()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
model_options = {"mask_prob": options["mask_ratio"]} if options["model"] == "bert4rec" else {}
model = (BERT4RecModel if model_options else SASRecModel)(
    n_blocks=options["blocks"],
    n_heads=options["heads"],
    n_factors=options["dim"],
    dropout_rate=options["dropout"],
    session_max_len=options["max_len"],
    batch_size=options["batch_size"],
    dataloader_num_workers=4 if IS_GPU else 0,
    get_trainer_func=lambda: trainer,
    recommend_torch_device=options["device"],
    **model_options,
).fit(dataset)
if options["job"] == "recommend":
    round_seconds = []
    for _ in range(3):
        start_time = read_clock()
        model.recommend(dataset.user_id_map.external_ids, dataset, k=10, filter_viewed=True)
        round_seconds.append(read_clock() - start_time)
    print(sorted(round_seconds)[1])
else:
    print(EpochTimer.seconds)
