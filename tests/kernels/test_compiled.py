"""Tests that need compiled kernels. Plain `pytest` runs these through `test_simulated.py`."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import test_attention
import test_attention_masks
import test_attention_options
import test_batching
import test_block
import test_layers
import test_losses
import test_optimizer
import test_ranking
import torch
from logs import make_cyclic_log, make_recommender
from oracles import DEVICE, assert_accurate, compute_output_and_grads, randint, randn

from seqrec import kernels, read_interactions
from seqrec.data.histories import Histories
from seqrec.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def triton_backend(simulated, launches):
    launches.clear()
    with kernels.use_backend("triton"):
        yield


def test_kernels_all_run_in_bfloat16(launches):
    test_attention.test_dropout_on_packed_input(True, BF16)
    test_attention.test_padding_anywhere_holds_nan_and_gives_zero(False, BF16)
    test_attention.test_head_sizes(50, BF16)
    test_attention.test_attention_nan_stays_within_sequence(True, torch.nan, 2, BF16)
    test_attention_masks.test_mask_ranges_bound_visible_tokens()
    test_attention_options.test_relative_bias_on_packed_input(True, "softmax", BF16)
    test_attention_options.test_fewer_key_heads_with_dropout("silu", BF16)
    for variant in ("full", "bce shared", "softmax per-row"):
        test_losses.test_loss_matches_float64(variant, 8.0, "mean", BF16)
    test_losses.test_ignored_negatives_are_left_out("softmax shared", -100, BF16)
    test_losses.test_exclude_bits_mask_items_per_row("none", 16, BF16)
    test_ranking.test_ranking_handles_ties_exclusions_and_allow_list(10, BF16)
    test_ranking.test_top_k_separates_scores_that_tf32_cannot(12, "triton")
    test_layers.test_linear_casts_weights_under_autocast("gelu", BF16)
    test_layers.test_add_layer_norm_matches_float64(0.3, 0.0, BF16)
    test_layers.test_rotary_matches_float64(64, BF16)
    test_block.test_block_matches_float64("middle", False, BF16)
    test_optimizer.test_adamw_matches_torch_in_float64(0.98, 0.9, "triton", BF16)
    test_optimizer.test_row_update_changes_rows_with_a_gradient_alone(50, "triton")
    test_batching.check_windows([0, 300, 0, 1], 9)
    test_batching.test_seen_bits_match_python(20, "triton")
    test_batching.check_selected_tokens([5, 0, 15, 150, 1], 1, 30)
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.rglob("*.py"))
    assert {launch.name for launch in launches} == set(re.findall(r"def _(\w+)_kernel\(", sources)) - {"empty"}


@pytest.mark.parametrize("min_items", [1, 2**15], ids=["rare targets", "every step"])
def test_fixed_shift_softmax_and_its_fallback_are_accurate(min_items, monkeypatch):
    """Only bfloat16 takes the fixed shift, and the interpreter has none."""
    monkeypatch.setattr("seqrec.kernels.losses.triton_impl.negatives.MIN_ITEMS_FOR_RARE_TARGETS", min_items)
    for margin in (-300, -30, 20):
        test_losses.test_full_softmax_keeps_relative_accuracy(margin, BF16, None)
    test_losses.test_full_softmax_finds_targets_in_every_step(BF16, None)
    test_losses.test_full_softmax_falls_back_for_huge_equal_logits(1e9, BF16, None)


def test_gather_windows_takes_many_windows():
    test_batching.test_gather_windows_takes_many_windows("triton")


def test_float32_attention_sums_wide_heads_in_halves():
    test_attention.test_head_sizes(128, torch.float32)


def test_float32_ranking_on_tensor_cores_is_as_exact_as_float32(launches):
    """Each target has a near copy whose score differs by 2e-6 of a typical score, which bfloat16 cannot resolve."""
    hidden = randn(9, 64)
    table = randn(100, 64, scale=0.125)
    targets = torch.randperm(100)[:9]
    near_copies = table[targets] + 2e-6 * hidden / hidden.square().sum(1, keepdim=True)
    for sign in (1, -1):
        extended_table = torch.cat([table, table[targets] + sign * (near_copies - table[targets])])
        scores = hidden.double() @ extended_table.double().T
        expected = (scores >= scores.gather(1, targets[:, None])).sum(1)
        assert torch.equal(kernels.target_ranks(hidden, extended_table, targets), expected)
    assert "mma" in launches[-1].kernel.asm["ptx"]
    test_ranking.test_equal_items_tie_at_any_position(3, torch.float32)


def test_top_k_slow_path_corrects_tf32():
    test_ranking.test_top_k_separates_scores_that_tf32_cannot(60, "triton")


def test_float16_score_scale_rounds_alike_in_both_passes():
    """Only compiled code fuses a multiplication with the next subtraction."""
    test_losses.test_temperature_does_not_overflow_float16("full", "triton")


def test_wide_float32_scores_are_summed_by_chunks():
    """The interpreter sums in float64. One running sum of these 768 terms is 13 ulps off."""
    hidden, table, targets = test_losses.make_inputs(70, 100, 768, scale=3.0)
    op, oracle = test_losses.make_functions("full", targets, 100)
    actual_results = compute_output_and_grads(op, [hidden, table])
    expected_results = compute_output_and_grads(oracle, [hidden.double(), table.double()])
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).abs().max() <= 6 * torch.finfo().eps * expected.abs().max()


def test_launch_cache_distinguishes_alignment_strides_and_dtypes():
    memory = randn(4096)
    for x in (
        memory[:2048].view(64, 32),
        memory[1:2049].view(64, 32),
        memory[:2112].view(64, 33)[:, :32],
        memory[:2048].view(32, 64).T,
        memory[:2048].view(64, 32).half(),
    ):
        for _ in range(2):
            assert_accurate(lambda x: kernels.add_layer_norm(x, None)[1], lambda x: torch.layer_norm(x, [32]), [x])


def test_launch_falls_back_when_tritons_private_interface_changes(monkeypatch):
    from seqrec.kernels.common import launch

    monkeypatch.setattr(launch, "libtriton", None)
    monkeypatch.setattr(launch, "_has_direct_launch", True)
    with pytest.warns(UserWarning, match="direct launch fails"):
        launch.probe_launch(DEVICE)
    for _ in range(2):
        assert_accurate(
            lambda x: kernels.add_layer_norm(x, None)[1], lambda x: torch.layer_norm(x, [32]), [randn(64, 32)]
        )


def test_new_length_compiles_no_kernel(launches):
    def get_kernel_hashes(rows):
        launches.clear()
        x = randn(rows, 32, dtype=BF16)
        ids = randint(rows, rows)
        offsets = torch.tensor([0, rows], device=DEVICE)
        compute_output_and_grads(lambda x: kernels.flash_packed_attn(*[x[:, None]] * 3, offsets, causal=True), [x])
        compute_output_and_grads(lambda x: kernels.chunked_cross_entropy(x, x, ids), [x])
        compute_output_and_grads(lambda x: kernels.fused_linear(x, x[:16]), [x])
        return [launch.kernel.hash for launch in launches]

    assert get_kernel_hashes(128) == get_kernel_hashes(129)


def test_precompile_launches_nothing_and_leaves_nothing_to_compile(launches, monkeypatch):
    monkeypatch.undo()  # the poison would overwrite the dry run's zeros
    settings = (
        make_recommender(dim=32, epochs=1, precision="bfloat16", backend="torch")
        .fit(make_cyclic_log(), refit=False)
        .settings
    )
    log = read_interactions(make_cyclic_log())
    trainer = Trainer("sasrec", replace(settings, backend="triton"), log.num_items, Histories.from_log(log))
    before = {name: tensor.clone() for name, tensor in trainer.step.state_dict().items()}
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", True, raising=False)  # the ops then assert ids on the device
        trainer.precompile(None)
    assert not launches
    torch.testing.assert_close(trainer.step.state_dict(), before, rtol=0, atol=0)
    compiled = []
    monkeypatch.setattr(
        "triton.knobs.runtime.jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    trainer.step(trainer._sample_windows(), trainer.windows.capacity)
    assert len(launches) > 15 and compiled == []


def test_training_in_bfloat16_matches_torch_backend():
    log = {"long": torch.randperm(200)[:140].tolist(), "short": [1, 2, 3, 4, 5]}
    settings = {"dim": 32, "dropout": 0.1, "epochs": 2, "validate_every": 2, "precision": "bfloat16", "skip_seen": True}
    triton_run, torch_run = (
        make_recommender(backend=backend, **settings).fit(log, refit=False) for backend in ("triton", "torch")
    )
    assert [line["loss"] for line in triton_run.history] == pytest.approx(
        [line["loss"] for line in torch_run.history], rel=2e-3
    )
    assert triton_run.history[1]["loss"] < triton_run.history[0]["loss"] - 0.05
