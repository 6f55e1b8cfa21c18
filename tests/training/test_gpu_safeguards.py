"""Safeguards for training on a GPU: the kernel check, its fallback, CUDA graphs and NCCL."""

import warnings

import pytest
import torch
from logs import make_cyclic_log, make_recommender
from oracles import needs_gpu
from test_distributed import TESTS_DIRECTORY, launch_torchrun
from test_training import ROW_UPDATE, STEP_CONFIGS, make_trainer
from torch.testing import assert_close

from seqrec import SeqrecError
from seqrec.kernels import use_backend
from seqrec.kernels.layers import torch_impl
from seqrec.training.graphed_step import GraphedStep
from seqrec.training.step import TrainingStep
from seqrec.training.trainer import Trainer

pytest.importorskip("triton")
from seqrec.kernels.layers.triton_impl import norm, rotary


def raise_out_of_resource(*_):
    raise RuntimeError("out of resource: shared memory")


KERNEL_PATCHES = {
    "the items loss is nan": (
        rotary,
        "rotate",
        lambda args, x, direction: torch_impl.rotate(args._replace(cos=args.cos * torch.nan), x, direction),
    ),
    # Only the backward pass is wrong.
    "the gradient of .* is off": (
        norm,
        "backward",
        lambda *x: [g if g is None else 1.2 * g for g in torch_impl.add_norm_backward(*x)],
    ),
    "out of resource": (rotary, "rotate", raise_out_of_resource),
}


@pytest.mark.parametrize("name, settings", [("sasrec", ROW_UPDATE), ("cadirec", {"batch_size": 4})], ids=str)
def test_kernel_check_passes_without_changing_state(name, settings):
    trainer = make_trainer(name, **settings)
    before = {key: x.clone() for key, x in trainer.step.state_dict().items()}, torch.get_rng_state()
    with use_backend("triton"):
        assert trainer.find_kernel_mismatch() is None
    assert_close((trainer.step.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(p.grad is None for p in trainer.model.parameters())


@pytest.mark.parametrize("message", KERNEL_PATCHES)
def test_fit_falls_back_to_torch_on_kernel_mismatch(message, monkeypatch):
    monkeypatch.setattr(*KERNEL_PATCHES[message])
    with (
        use_backend("triton"),
        pytest.warns(UserWarning, match=f"{message}.*takes the PyTorch path") as caught_warnings,
    ):
        recommender = make_recommender(positions="rotary", precision="float32").fit(make_cyclic_log())
    assert (
        sum("failed their check" in str(x.message) for x in caught_warnings) == 1
        and recommender.settings.backend == "torch"
    )
    expected = make_recommender(positions="rotary", precision="float32", backend="torch").fit(make_cyclic_log())
    assert [x["loss"] for x in recommender.history] == pytest.approx([x["loss"] for x in expected.history], rel=1e-4)
    with pytest.raises(SeqrecError, match=message), warnings.catch_warnings(action="error", category=UserWarning):
        make_recommender(positions="rotary", precision="float32", backend="triton").fit(make_cyclic_log())


@pytest.mark.parametrize("error_class", [KeyboardInterrupt, RuntimeError])
def test_cuda_graph_is_released_on_exception(error_class, monkeypatch):
    class FakeGraph:
        released = False

        def reset(self):
            FakeGraph.released = True

    def capture_and_raise(trainer, *_):
        trainer._graphed = GraphedStep(trainer.step)
        raise error_class

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(Trainer, "train_epoch", capture_and_raise)
    with pytest.raises(error_class):
        make_recommender().fit(make_cyclic_log())
    assert FakeGraph.released


@needs_gpu
@pytest.mark.parametrize("name, settings", STEP_CONFIGS, ids=str)
def test_graphed_bfloat16_run_matches_eager_run(name, settings, monkeypatch):
    graphed, eager = (make_trainer(name, precision="bfloat16", cuda_graph=x, **settings) for x in (True, False))
    assert graphed.find_kernel_mismatch() is None
    expected, losses = ([trainer.train_epoch(epoch)["loss"] for epoch in (1, 2, 3)] for trainer in (eager, graphed))
    assert losses == pytest.approx(expected, rel=2e-2)
    # By now every step is a replay.
    monkeypatch.setattr(TrainingStep, "__call__", raise_out_of_resource)
    # BERT4Rec's loss is flat for up to ten epochs.
    later_losses = [graphed.train_epoch(epoch)["loss"] for epoch in range(4, 21)]
    assert later_losses[-1] < 0.95 * losses[0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("outcome", ["finished", "interrupted"])
def test_two_gpus_agree_over_nccl_and_exit(outcome, tmp_path):
    launch_torchrun(TESTS_DIRECTORY / "training" / "two_gpus.py", tmp_path, outcome)
    assert len(list(tmp_path.glob("done-*"))) == 2
    if outcome == "finished":
        assert_close(*(torch.load(path, "cpu") for path in tmp_path.glob("done-*")), rtol=0, atol=0)
