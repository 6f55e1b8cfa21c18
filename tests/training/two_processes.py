"""Run by test_distributed.py under torchrun. Each check asserts in both processes."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from logs import SMALL_SETTINGS, make_cyclic_log, make_recommender
from own_models import Layered
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from seqrec import Interactions, SeqrecError
from seqrec.config.profile import LogProfile
from seqrec.data.histories import Histories
from seqrec.evaluation.new_log import evaluate_new_events
from seqrec.models import MODELS, find_model
from seqrec.pipeline.defaults import resolve_settings
from seqrec.pipeline.statistics import DatasetStatistics
from seqrec.runtime.processes import join_process_group
from seqrec.training.trainer import Trainer

OUTPUT_DIRECTORY = Path(sys.argv[1])
LOG = make_cyclic_log(101)


def check_gradients_equal_one_process(processes, name, **requested):
    requested = SMALL_SETTINGS | {"device": "cpu", "precision": "float32", "dropout": 0} | requested
    settings = resolve_settings(name, "default", requested, DatasetStatistics(LogProfile(101, 40, 900, 0)))
    for empty_window_count in (3, 16):
        distributed, single_process = (
            Trainer(name, settings, 40, Histories.from_log(Interactions.from_histories(LOG)), p)
            for p in (processes, None)
        )
        batch_windows = torch.from_numpy(distributed.windows.make_epoch_batches(np.random.default_rng(0), 2)[0])
        batch_windows[1, 1, :empty_window_count] = 0
        for trainer, windows in (
            (distributed, batch_windows[processes.rank]),
            (single_process, torch.cat(list(batch_windows), 1)),
        ):
            torch.manual_seed(0)
            trainer.step(windows, 512)
        # After one step the optimizer's moments are the gradient and its square.
        actual, expected = (
            {k: v for k, v in t.step.state_dict().items() if k.startswith(("exp_avg/", "row"))}
            for t in (distributed, single_process)
        )
        assert_close(actual, expected, rtol=1e-4, atol=1e-7)
        assert distributed.step.pop_losses() == pytest.approx(single_process.step.pop_losses())


def check_resume_and_evaluate(processes, name, **settings):
    run_directory = OUTPUT_DIRECTORY / f"{find_model(name).name}-{len(settings)}"
    settings = settings | {"device": "cpu"}
    make_recommender(name, epochs=1, **settings).fit(LOG, out=run_directory, refit=False)
    resumed = make_recommender(name, **settings).fit(LOG, out=run_directory, refit=False, resume=True)
    uninterrupted = make_recommender(name, **settings).fit(LOG, refit=False)
    for weights in processes.all_gather_object(resumed.model.state_dict()):
        assert_close(weights, uninterrupted.model.state_dict(), rtol=0, atol=0)
    events = resumed._bundle.find_known_events(Interactions.from_histories(LOG))
    single_process = evaluate_new_events(resumed._bundle, events, resumed.settings)
    assert json.loads((run_directory / "metrics.json").read_text())["test"] == pytest.approx(single_process["test"])
    with pytest.raises(SeqrecError, match="already holds"):
        make_recommender(name, **settings).fit(LOG, out=run_directory)


def check_custom_ddp_loop(processes, name):
    model = MODELS[name](40, dim=16)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        optimizer.zero_grad()
        wrapped(model.batch([LOG[2 * step + processes.rank], LOG[9]], for_training=True)).backward()
        optimizer.step()
    assert_close(*processes.all_gather_object(model.state_dict()), rtol=0, atol=0)


with join_process_group(torch.device("cpu")) as processes:
    assert processes.world_size == 2
    check_gradients_equal_one_process(processes, "sasrec")
    check_gradients_equal_one_process(processes, "sasrec", loss="sampled_softmax", negatives=8, update="rows")
    check_gradients_equal_one_process(processes, "bert4rec", last_mask_share=1)
    check_resume_and_evaluate(processes, "sasrec", loss="bce", update="rows")
    check_resume_and_evaluate(processes, Layered)
    for name in MODELS:
        check_resume_and_evaluate(processes, name)
        check_custom_ddp_loop(processes, name)
for iteration in range(4):
    # Whichever process joins first must wait for the other's new rendezvous address.
    time.sleep(0.2 * ((iteration + processes.rank) % 2))
    with join_process_group(torch.device("cpu")) as rejoined:
        assert rejoined.all_gather_object(rejoined.rank) == [0, 1]
# A thread of the group that is still alive when Python exits can abort the process.
assert not [path for path in Path("/proc/self/task").glob("*/comm") if "gloo" in path.read_text()]
(OUTPUT_DIRECTORY / f"done-{processes.rank}").touch()
