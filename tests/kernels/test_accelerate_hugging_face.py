import copy
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from oracles import DEVICE, randint
from test_in_pytorch import OpRecorder
from torch.testing import assert_close

from seqrec.kernels import accelerate, use_backend
from seqrec.kernels.integrations.hugging_face import MODEL_TYPES

ROOT = Path(__file__).resolve().parents[2]
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "pad_token_id": 0}
ENCODER = SIZES | {"intermediate_size": 16}
DECODER = ENCODER | {"num_key_value_heads": 1, "head_dim": 8}
CONFIGS = {
    "albert": ENCODER | {"embedding_size": 8},
    "bart": SIZES | {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
    "bert": ENCODER,
    "distilbert": SIZES | {"hidden_dim": 16},
    "electra": ENCODER | {"embedding_size": 8},
    "gpt2": SIZES | {"num_hidden_layers": 2, "scale_attn_by_inverse_layer_idx": True},
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "modernbert": ENCODER | {"num_hidden_layers": 2, "local_attention": 4},
    "qwen2": DECODER,
    "qwen3": DECODER,
    "roberta": ENCODER,
    "t5": SIZES | {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1},
}
RIGHT_PADDED = torch.arange(11, device=DEVICE) < torch.tensor([[11], [6], [1]], device=DEVICE)


@pytest.fixture(scope="module")
def transformers():
    """Imported without the repository root on the path, where `kernels` would shadow Hugging Face's package."""
    with patch.object(sys, "path", [entry for entry in sys.path if Path(entry).resolve() != ROOT]):
        yield pytest.importorskip("transformers", "5.0")


def build_model(transformers, model_type, model_class="AutoModel", **options):
    """With large weights, so that attention is peaked."""
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS.get(model_type, DECODER), **options)
    model = getattr(transformers, model_class).from_config(config).to(DEVICE).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def assert_matches_native(native, **inputs):
    """Outputs and gradients match those of the native model in float64, and the ops are called."""
    items = randint(49, 3, 11) + 1
    if native.config.is_encoder_decoder:
        # The decoder has the encoder's length, and no padding.
        inputs["decoder_input_ids"] = items.flip(0)
    results = []
    for model in (copy.deepcopy(native).double(), accelerate(native)):
        with OpRecorder() as recorder:
            out = model(items, **inputs).last_hidden_state
        grads = torch.autograd.grad(out.sin().mean(), list(model.parameters()), materialize_grads=True)
        results.append([tensor.float() for tensor in (out, *grads)])
    assert recorder.calls
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_accelerate_matches_hugging_face_family(model_type, transformers):
    with use_backend("torch"):
        for attention_mask in (None, RIGHT_PADDED, RIGHT_PADDED.flip(1)):
            assert_matches_native(build_model(transformers, model_type), attention_mask=attention_mask)


@pytest.mark.parametrize("model_type", ["mistral", "t5"])
def test_accelerate_matches_hugging_face_family_on_triton(model_type, transformers):
    pytest.importorskip("triton")
    with use_backend("triton"):
        assert_matches_native(build_model(transformers, model_type), attention_mask=RIGHT_PADDED)


def test_accelerate_keeps_packed_sequences_apart(transformers):
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2, 3, 4]] * 3, device=DEVICE)
    with use_backend("torch"):
        assert_matches_native(build_model(transformers, "llama"), position_ids=positions, use_cache=False)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_accelerate_matches_generation_with_cache(cache, padded, transformers):
    model = build_model(transformers, "llama", "AutoModelForCausalLM")
    inputs = {"input_ids": randint(49, 3, 11) + 1, "attention_mask": (RIGHT_PADDED.flip(1) | (not padded)).long()}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    expected = model.generate(**inputs, **options, cache_implementation=cache).logits
    with use_backend("torch"):
        actual = accelerate(model).generate(**inputs, **options, cache_implementation=cache).logits
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_type, implementation", [("gemma", "sdpa"), ("gemma2", "eager"), ("bert", "eager")])
def test_accelerate_skips_unsupported_hugging_face_model(model_type, implementation, transformers):
    model = build_model(transformers, model_type, attn_implementation=implementation)
    with pytest.warns(UserWarning, match="converted nothing"):
        accelerate(model)
    assert model.config._attn_implementation == implementation


def test_hugging_face_example_matches_native(transformers):
    with use_backend("torch"):
        names = runpy.run_path(str(ROOT / "examples" / "hugging_face.py"))
    assert 0 < (names["accelerated_scores"] - names["native_scores"]).abs().max() < 1e-5
