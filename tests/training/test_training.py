import numpy as np
import pytest
import torch
from logs import get_small_settings, make_cyclic_log, make_random_log, make_recommender
from oracles import DEVICE, needs_gpu
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from examples.gru import GRU4Rec
from seqrec import Interactions, Recommender, SeqrecError, read_interactions
from seqrec.config.profile import LogProfile
from seqrec.data.histories import Histories
from seqrec.kernels.optimizer.args import Hyperparameters
from seqrec.models import MODELS
from seqrec.pipeline.defaults import resolve_settings
from seqrec.pipeline.statistics import DatasetStatistics
from seqrec.training import memory
from seqrec.training.trainer import Trainer

parametrize_model = pytest.mark.parametrize("name", MODELS)
ROW_UPDATE = {"loss": "sampled_softmax", "negatives": 8, "update": "rows"}
STEP_CONFIGS = [
    ("sasrec", {"skip_seen": True}),
    ("sasrec", ROW_UPDATE),
    ("sasrec", {"loss": "bce", "sampling": "unseen"}),
    ("bert4rec", {}),
    ("cadirec", {}),
    (GRU4Rec, {}),
    (GRU4Rec, ROW_UPDATE),
]


def make_trainer(name, items=40, device=DEVICE, **requested):
    requested = get_small_settings(name) | {"device": str(device), "precision": "float32"} | requested
    settings = resolve_settings(name, "default", requested, DatasetStatistics(LogProfile(100, items, 900, 0)))
    return Trainer(name, settings, items, Histories.from_log(Interactions.from_histories(make_cyclic_log())))


def get_first_windows(trainer):
    return torch.from_numpy(trainer.windows.make_epoch_batches(np.random.default_rng(0))[0, 0]).to(trainer.device)


@pytest.mark.parametrize(
    "name, settings",
    [
        *STEP_CONFIGS,
        ("sasrec", {"loss": "gbce", "negatives": 16}),
        ("sasrec", {"precision": "bfloat16"}),
        ("bert4rec", ROW_UPDATE | {"negatives": 64}),
        ("sasrec", {"preset": "paper"}),
        ("bert4rec", {"preset": "paper"}),
        ("cadirec", {"preset": "paper"}),
    ],
    ids=str,
)
def test_fit_learns_sequential_pattern(name, settings):
    epochs = 10 if name == "sasrec" and settings.get("loss") != "gbce" else 25 if name == "cadirec" else 60
    metrics = (
        make_recommender(name, epochs=epochs, averaging=0, patience=0, validate_every=60, **settings)
        .fit(make_cyclic_log(200), refit=False)
        .metrics
    )
    assert metrics["test"]["hr@5"] > 0.9
    assert metrics["baselines"]["popularity"]["test"]["hr@5"] < 0.3


@parametrize_model
def test_fit_stays_at_chance_on_random_log(name):
    metrics = make_recommender(name, epochs=6, batch_size=64).fit(make_random_log(600, 100), refit=False).metrics
    assert metrics["test"]["hr@10"] == pytest.approx(10 / 91.5, abs=0.04)


@pytest.mark.parametrize("name, settings", [*STEP_CONFIGS, ("sasrec", {"protocol": "popularity100"})], ids=str)
def test_held_out_items_change_no_weight(name, settings):
    log = make_cyclic_log()
    perturbed_log = {user: [*items[:-1], items[0]] for user, items in log.items()}
    weights = [
        make_recommender(name, device="cpu", **settings).fit(x, refit=False).model.state_dict()
        for x in (log, perturbed_log)
    ]
    assert_close(*weights, rtol=0, atol=0)


def test_early_stopping_keeps_best_epoch():
    recommender = make_recommender(epochs=50, patience=2).fit(make_random_log(), refit=False)
    scores = [entry["validation"]["ndcg@10"] for entry in recommender.history]
    # On a random log, the best epoch's gain may be within noise, which does not extend the run.
    assert recommender.metrics["best_epoch"] == np.argmax(scores) + 1 < len(scores) <= np.argmax(scores) + 3
    assert recommender.metrics["validation"]["ndcg@10"] == pytest.approx(max(scores))


def test_triton_and_torch_losses_match_at_length_512():
    pytest.importorskip("triton")
    log = {"long": np.random.default_rng(0).permutation(600)[:515].tolist(), "short": [1, 2, 3, 4, 5]}
    settings = {"max_len": 512, "heads": 1, "dropout": 0, "epochs": 2, "validate_every": 2, "precision": "float32"}
    triton_run, torch_run = (
        make_recommender(backend=backend, **settings).fit(log, refit=False) for backend in ("triton", "torch")
    )
    assert [entry["loss"] for entry in triton_run.history] == pytest.approx(
        [entry["loss"] for entry in torch_run.history], rel=1e-5
    )
    assert triton_run.history[1]["loss"] < triton_run.history[0]["loss"] - 0.01


@pytest.mark.parametrize("settings", [{}, ROW_UPDATE], ids=str)
def test_step_is_independent_of_padding(settings):
    results = []
    for padding in (0, 300):
        trainer = make_trainer("sasrec", dropout=0, **settings)
        windows = get_first_windows(trainer)
        trainer.step(torch.nn.functional.pad(windows, (0, padding // 100)), int(windows[1].sum()) + padding)
        state = trainer.step.state_dict()
        results.append(
            (trainer.step.pop_losses(), {k: v for k, v in state.items() if k.startswith(("exp_avg/", "row"))})
        )
    assert_close(*results, rtol=1e-4, atol=1e-7)


class HostSyncRecorder(TorchDispatchMode):
    """Records ops that would synchronize with the host or copy from it. seqrec's custom ops are opaque to it."""

    def __init__(self):
        super().__init__()
        self.op_names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        uses_mask = op.name().startswith("aten::index") and "torch.bool" in str(
            [getattr(x, "dtype", "") for x in args[1]] if isinstance(args[1], list) else ""
        )
        has_dynamic_shape = torch.Tag.dynamic_output_shape in op.tags and op.name() != "aten::index.Tensor"
        if uses_mask or has_dynamic_shape or torch.Tag.data_dependent_output in op.tags or "lift_fresh" in op.name():
            self.op_names.append(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name, settings", STEP_CONFIGS, ids=str)
def test_step_has_no_host_synchronization(name, settings):
    trainer = make_trainer(name, **settings)
    windows = get_first_windows(trainer)
    trainer.step(windows, trainer.windows.capacity)
    with HostSyncRecorder() as recorder:
        trainer.step(windows, trainer.windows.capacity)
    assert recorder.op_names == []


@needs_gpu
@pytest.mark.parametrize("name, settings", STEP_CONFIGS, ids=str)
def test_graphed_run_matches_eager_run(name, settings):
    trainers = (make_trainer(name, cuda_graph=graphed, **settings) for graphed in (True, False))
    graphed, eager = ([trainer.train_epoch(epoch)["loss"] for epoch in (1, 2, 3)] for trainer in trainers)
    assert graphed == pytest.approx(eager, rel=1e-3)


@pytest.mark.parametrize("name, settings", [*((name, {}) for name in MODELS), ("bert4rec", ROW_UPDATE)], ids=str)
def test_losses_compile_as_one_graph(name, settings):
    trainer = make_trainer(name, dropout=0, **settings)
    task = trainer.model.draw(trainer.model.batch([[1, 2, 3, 4], [5, 6, 7]], for_training=True))
    task = trainer.step.row_update.gather_rows(task) if settings else task
    assert_close(
        torch.compile(trainer.model.losses, fullgraph=True, backend="aot_eager")(task), trainer.model.losses(task)
    )


def test_row_update_matches_dense_gradient_and_changes_only_used_rows():
    trainer = make_trainer("sasrec", items=500, dropout=0, row_rate_factor=3, **ROW_UPDATE)
    trainer.step.row_update.enable_bias_correction(torch.tensor([1]))
    model = trainer.model
    step = trainer.step
    task = model.draw(model.batch([[1, 2, 3, 2], [5, 6]], for_training=True), step.sampler)
    step.backward(task)
    dense = model.items.grad
    before = model.items.detach().clone()
    model.items.grad = None
    local_task = step.row_update.gather_rows(task)
    step.backward(local_task)
    rows = local_task.batch.table_rows
    assert_close(torch.zeros_like(dense).index_add(0, rows.ids, rows.table.grad), dense)
    step.row_update.step(rows)
    used = sorted({1, 2, 3, 5, 6, *task.negatives.flatten().tolist()})
    assert (model.items != before).any(1).nonzero().flatten().tolist() == used
    rms = dense[used].square().mean(1, keepdim=True).sqrt()
    # Only a trained row's second moment has its bias corrected.
    rms[torch.tensor(used) != 1] *= (1 - 0.98) ** 0.5
    direction = dense[used] / (rms + 1e-8)
    assert_close(model.items.detach()[used], before[used] - 3e-2 * (direction + 0.05 * before[used]))


@pytest.mark.parametrize(
    "model, settings, message",
    [
        ("sasrec", {"max_length": 5}, "Did you mean max_len"),
        ("sasrec", {"dropout": 1}, "dropout must be less than 1, not 1"),
        ("sasrec", {"epochs": 2.5}, "epochs must be a valid integer, not 2.5"),
        ("sasrec", {"tied": "no"}, "tied must be a valid boolean"),
        ("sasrec", {"learning_rate": float("nan")}, "learning_rate"),
        ("sasrec", {"loss": "bpr"}, "loss must be 'ce', 'bce', "),
        ("sasrec", {"dim": 50, "heads": 4}, r"heads \(4\) must divide dim"),
        ("sasrec", {"update": "rows"}, "needs a sampled loss"),
        ("sasrec", {"device": "abacus"}, "Cannot use device 'abacus'"),
        ("sasrec", {"preset": "best"}, "preset must be one of"),
        ("cadirec", {"update": "rows"}, "cannot train CaDiRec"),
        ("gru4rec", {}, "model must be one of"),
    ],
)
def test_fit_rejects_invalid_setting(model, settings, message):
    with pytest.raises(SeqrecError, match=message):
        Recommender(model, **settings).fit(make_cyclic_log())


def test_memory_check_suggests_settings(monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda device: 8 * 2**30)
    with pytest.raises(SeqrecError, match="item table: use loss 'sampled_softmax' with update 'rows'"):
        make_trainer("sasrec", items=10**7, dim=64, loss="ce")


def test_weight_average_discounts_early_steps():
    log = read_interactions(make_cyclic_log())
    settings = make_recommender(epochs=1, device="cpu").fit(log, refit=False).settings
    trainer = Trainer("sasrec", settings, log.num_items, Histories.from_log(log))
    trainer.step.optimizer.hyperparameters = Hyperparameters(0.0, 0.98, 0.0)
    means = []
    for epoch, value in enumerate([0, 0, 1, 1, 1], 1):
        trainer.model.items.detach().fill_(5 + value)
        trainer.train_epoch(epoch)
        with trainer.average.use_as_parameters():
            model = trainer.model.eval()
            means.append(model.items[0, 0].item() - 5)
    # A constant-decay moving average over three epochs would be at 0.78.
    assert means[:2] == pytest.approx([0, 0], abs=1e-5) and means[2] < means[3] and 0.9 < means[4] < 1
