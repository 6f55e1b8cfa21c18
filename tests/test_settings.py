import pickle

import numpy as np
import pytest
from logs import make_cyclic_log, make_recommender

from seqrec import Recommender, SeqrecError
from seqrec.models import MODELS, SASRec, SequenceModel


@pytest.mark.parametrize(
    "model, settings, message",
    [
        (
            "sasrec",
            {"temperature": 0.05},
            "temperature would do nothing: it belongs to cadirec and hstu, not to",
        ),
        ("sasrec", {"mask_ratio": 0.9}, "belongs to bert4rec and cadirec"),
        ("cadirec", {"last_mask_share": 0.5}, "belongs to bert4rec"),
        ("sasrec", {"negatives": 500}, "negatives would do nothing: the loss is ce"),
        ("bert4rec", {"sampling": "popularity", "shared_negatives": True}, "sampling would.*shared_negatives would"),
        ("sasrec", {"loss": "bce", "gbce_t": 0.5}, "the loss is bce, not gbce"),
        ("sasrec", {"holdout": 0.2, "split": "leave_one_out"}, "the split is leave_one_out"),
        ("sasrec", {"blocks": 0, "heads": 4}, "heads would do nothing: blocks is 0"),
        ("sasrec", {"blocks": 0, "positions": "rotary"}, "act in attention"),
        ("bert4rec", {"last_mask_share": 1, "mask_ratio": 0.5}, "last_mask_share is 1"),
        ("cadirec", {"contrast_weight": 0, "temperature": 2}, "contrast_weight is 0"),
        ("cadirec", {"contrast_weight": 0, "diffusion_weight": 0, "mask_ratio": 0.5}, "diffusion_weight are 0"),
        ("bert4rec", {"skip_seen": True}, "needs a causal model"),
    ],
    ids=str,
)
def test_fit_rejects_unused_setting(model, settings, message):
    with pytest.raises(SeqrecError, match=message):
        Recommender(model, **settings).fit(make_cyclic_log())


def test_model_and_evaluate_reject_unused_setting():
    with pytest.raises(SeqrecError, match="negatives would do nothing"):
        SASRec(9, negatives=5)
    recommender = make_recommender(epochs=1).fit(make_cyclic_log(), refit=False)
    for name, value in {"holdout": 0.2, "seed": 1}.items():
        with pytest.raises(SeqrecError, match=f"{name} would do nothing"):
            recommender.evaluate(make_cyclic_log(), **{name: value})
    assert recommender.evaluate(make_cyclic_log(), protocol="uniform100", seed=1)["test"]


@pytest.mark.parametrize("name", MODELS)
def test_reported_settings_reproduce_run(name, tmp_path):
    first = make_recommender(name, device="cpu").fit(make_cyclic_log(), refit=False, out=tmp_path)
    for repeated in (Recommender(name, **first.metrics["settings"]), Recommender.load(tmp_path, device="cpu")):
        assert repeated.fit(make_cyclic_log(), refit=False).metrics["test"] == first.metrics["test"]
    assert pickle.loads(pickle.dumps(first)).settings == first.settings


def test_settings_convert_values_to_declared_types():
    values = {"dim": np.int64(8), "dropout": np.float32(0.5), "averaging": 1, "loss": "BCE", "cutoffs": [20, 3]}
    settings = make_recommender(epochs=1, **values).fit(make_cyclic_log(), refit=False).settings
    assert repr([getattr(settings, name) for name in values]) == "[8, 0.5, 1.0, 'bce', (3, 10, 20)]"


@pytest.mark.parametrize(
    "name, value, requirement",
    [
        ("dim", 0, "at least 1"),
        ("dim", 513, "at most 512"),
        ("dim", "8", "a valid integer"),
        ("dropout", float("nan"), "a finite number"),
        ("loss", "bpr", "'ce', 'bce', 'gbce' or 'sampled_softmax'"),
    ],
)
def test_settings_error_names_requirement_and_value(name, value, requirement):
    with pytest.raises(SeqrecError) as error:
        SASRec.Settings(**{name: value})
    assert str(error.value) == f"{name} must be {requirement}, not {value!r}."


def test_config_file_selects_model_and_preset(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('model = "BERT4Rec"\npreset = "paper"\nepochs = 1\ndim = 8\n')
    recommender = Recommender(config=config).fit(make_cyclic_log(), refit=False)
    assert (recommender.metrics["model"], recommender.settings.averaging, recommender.settings.dim) == (
        "bert4rec",
        0,
        8,
    )
    overridden = Recommender("sasrec", preset="default", config=config)
    assert (overridden.model_name, overridden.preset) == ("sasrec", "default")


def test_settings_reject_invalid_declaration():
    with pytest.raises(TypeError, match="dropout is a setting already"):

        class Redeclared(SASRec.Settings):
            dropout = 0.1

    with pytest.raises(TypeError, match=r"must extend SASRec\.Settings"):

        class Narrowed(SASRec):
            class Settings(SequenceModel.Settings):
                pass

    class Unserializable(SASRec):
        class Settings(SASRec.Settings):
            activation: object = None

    with pytest.raises(SeqrecError, match="activation needs a default, and one of the types"):
        Recommender(Unserializable)


@pytest.mark.parametrize(
    "text",
    ["dim = " + "[" * 2000 + "]" * 2000, "dim" + ".a" * 2000 + " = 1", "dim = 0x" + "f" * 5000, "#" * 30_000],
    ids=["nested", "dotted", "huge", "long"],
)
def test_config_file_rejects_oversized_input(tmp_path, text):
    config = tmp_path / "run.toml"
    config.write_text(text)
    with pytest.raises(SeqrecError, match="Cannot read the settings"):
        Recommender(config=config)
