import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from logs import make_cyclic_log, write_histories
from own_models import SMALL, Layered
from torch import nn
from torch.testing import assert_close

from examples.gru import GRU4Rec
from seqrec import Recommender, SeqrecError, read_interactions
from seqrec.cli.main import main
from seqrec.models import MODELS, Block, SASRec, Stream

ROOT = Path(__file__).parents[2]
ROW_UPDATE_SETTINGS = {"loss": "bce", "update": "rows"}


def test_cli_trains_resumes_and_serves_example_model(tmp_path, capsys):
    data = write_histories(tmp_path / "log.txt", make_cyclic_log(200))
    run = str(tmp_path / "run")
    model = ["--model", "examples.gru:GRU4Rec"]
    train = ["train", data, "--out", run, "--dim=16", "--learning-rate=0.02", "--averaging=0", "--patience=0"]
    assert main([*train, *model, "--layers=2", "--epochs=2"]) == 0
    for command in ([*train, "--resume"], ["evaluate", run, data], ["recommend", run, data]):
        assert main(command) == 2
        assert "trained as examples.gru:GRU4Rec" in capsys.readouterr().err
    assert main([*train, *model, "--resume", "--epochs=15"]) == 0
    metrics = json.loads(Path(run, "metrics.json").read_text())
    assert (metrics["model"], metrics["settings"]["layers"], metrics["epochs"]) == ("gru4rec", 2, 15)
    assert metrics["test"]["hr@5"] > 0.9
    capsys.readouterr()
    assert main(["evaluate", run, data, *model, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["test"] == metrics["test"]
    assert main(["recommend", run, data, *model]) == 0


def test_cli_imports_model_from_working_directory(tmp_path):
    (tmp_path / "custom.py").write_text((ROOT / "examples" / "gru.py").read_text())
    (tmp_path / "run.toml").write_text('model = "custom:GRU4Rec"')
    # -P leaves the working directory off sys.path, as the installed command does.
    command = [sys.executable, "-P", "-m", "seqrec", "train", "--config", "run.toml", "--help"]
    help_text = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    assert "stacked GRU layers" in help_text and "--mask-ratio" in help_text


def test_load_imports_nothing_and_requires_matching_class(tmp_path, monkeypatch):
    class Custom(SASRec):
        def encode(self, batch, rows=None):
            return -super().encode(batch, rows)

    class SameName(SASRec):
        name = "sasrec"

    class Changed(GRU4Rec):
        name = "gru4rec"

        def add_layers(self):
            self.other = nn.Linear(2, 2)

    for model_class, other_model, message in (
        (Custom, "sasrec", "the stored one is 'custom'"),
        (SameName, SASRec, "trained as .*SameName"),
        (GRU4Rec, Changed, "Changed does not have the layers"),
    ):
        out = tmp_path / model_class.name
        trained = Recommender(model_class, **SMALL).fit(make_cyclic_log(), refit=False, out=out)
        with (
            monkeypatch.context() as patch,
            pytest.raises(SeqrecError, match=f"trained as .*{model_class.__name__}. Pass"),
        ):
            patch.delitem(sys.modules, "examples.gru")
            try:
                Recommender.load(out)
            finally:
                assert "examples.gru" not in sys.modules
        with pytest.raises(SeqrecError, match=message):
            Recommender.load(out, model=other_model)
        assert Recommender.load(out, model=model_class, device="cpu").recommend(make_cyclic_log()) == trained.recommend(
            make_cyclic_log()
        )


@pytest.mark.parametrize("settings", [{}, ROW_UPDATE_SETTINGS], ids=str)
def test_resume_and_load_restore_buffers_and_tied_frozen_lazy_layers(settings, tmp_path):
    def fit(epochs, **options):
        return Recommender(Layered, **SMALL | settings | {"epochs": epochs}).fit(
            make_cyclic_log(), refit=False, **options
        )

    fit(1, out=tmp_path)
    resumed = fit(3, out=tmp_path, resume=True)
    uninterrupted = fit(3)
    for actual in (resumed, Recommender.load(tmp_path, model=Layered, device="cpu")):
        assert_close(actual.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert uninterrupted.model.frozen.tolist() == [1] * 16


def test_row_updates_reject_incompatible_model():
    class Direct(GRU4Rec):
        def embed(self, batch):
            return self.items[batch.items]

    class Shifted(GRU4Rec):
        def embed(self, batch):
            return super().embed(batch._replace(items=(batch.items + 1) % self.num_items))

    sparse = {user: list(range(50 * user, 50 * user + 50, 2)) for user in range(20)}
    for model_class, error in ((Direct, SeqrecError), (Shifted, RuntimeError)):
        with pytest.raises(error, match="row_updates = False"):
            Recommender(model_class, **SMALL | ROW_UPDATE_SETTINGS | {"batch_size": 2}).fit(sparse)


def test_row_updates_preserve_batch_item_indices():
    seen = set()

    class Recording(GRU4Rec):
        def embed(self, batch):
            seen.update(batch.items.tolist())
            return super().embed(batch)

    Recommender(Recording, **SMALL | ROW_UPDATE_SETTINGS).fit(make_cyclic_log(), refit=False)
    assert seen == set(range(40))


def test_encode_rejects_incorrect_output_shape():
    class IgnoresRows(GRU4Rec):
        def encode(self, batch, rows=None):
            return super().encode(batch)

    with pytest.raises(SeqrecError, match=r"IgnoresRows.encode must return .* \[100, 16\], not"):
        Recommender(IgnoresRows, **SMALL).fit(make_cyclic_log())


def test_block_type_overrides_block_setting():
    class IdentityBlock(Block):
        def forward(self, stream, batch, waves, rows):
            return stream if rows is None else Stream(stream.total()[rows])

    class Custom(SASRec):
        block_type = IdentityBlock

    assert [type(block) for block in Recommender(Custom, **SMALL).fit(make_cyclic_log()).model.encoder.blocks] == [
        IdentityBlock
    ] * 2
    with pytest.raises(SeqrecError, match="custom sets block_type"):
        Recommender(Custom, block="post_norm").fit(make_cyclic_log())


@pytest.mark.parametrize(
    "model, options, message",
    [
        (GRU4Rec, {"heads": 4}, "heads would do nothing"),
        (GRU4Rec, {"layers": 0}, "layers must be at least 1, not 0"),
        (GRU4Rec, {"preset": "paper"}, "gru4rec has no such preset"),
        ("examples.gru:Missing", {}, "Cannot import the model"),
        ("torch.nn:GRU", {}, "subclass of seqrec.models.SequenceModel"),
    ],
)
def test_custom_model_rejects_invalid_options(model, options, message):
    with pytest.raises(SeqrecError, match=message):
        Recommender(model, **options).fit(make_cyclic_log())


def make_timed_log(first_time=0):
    """Each timestamp encodes its item: item = time % 40."""
    events = [
        (user, item, first_time + 40 * n + item)
        for user, items in make_cyclic_log().items()
        for n, item in enumerate(items)
    ]
    return read_interactions(dict(zip(("user_id", "item_id", "timestamp"), np.array(events).T, strict=True)))


@pytest.mark.parametrize("parent", [*MODELS.values(), GRU4Rec])
def test_event_fields_are_present_in_every_batch(parent, tmp_path, monkeypatch):
    checked = []

    class Timed(parent):
        @classmethod
        def event_fields(cls, settings):
            return ("times",)

        def embed(self, batch):
            matches = (batch.field("times") % 40 == batch.items)[batch.real]
            # CaDiRec's views keep the times of the items that they replace.
            checked.append(bool(matches.all()) or (self.training and "contrast_weight" in vars(self.settings)))
            return super().embed(batch)

    trained = Recommender(Timed, **SMALL, max_len=4).fit(make_timed_log(), refit=False, out=tmp_path)
    trained.evaluate(make_timed_log())
    data = tmp_path / "new.csv"
    data.write_text("user_id,item_id,timestamp\na,1,1\nb,3,43\nb,unknown,50\nb,7,87\n")
    monkeypatch.setattr(sys.modules[__name__], "Timed", Timed, raising=False)
    checked_before = len(checked)
    assert main(["recommend", str(tmp_path), str(data), "--user=b", f"--model={__name__}:Timed"]) == 0
    assert all(checked) and len(checked) > checked_before
    with pytest.raises(SeqrecError, match="the log has no times"):
        trained.recommend({"visitor": [1, 2]})
    with pytest.raises(SeqrecError, match="other data"):
        Recommender(Timed).fit(make_timed_log(40), out=tmp_path, resume=True)


def test_batch_pad_and_unpad_round_trip():
    model = GRU4Rec(9, dim=4).eval()
    batch = model.batch([[1, 2, 3], [], [4]])
    assert batch.pad(batch.items).tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]
    assert batch.unpad(batch.pad(batch.items)).tolist() == [1, 2, 3, 4]
    assert batch.unpad(batch.pad(batch.items), torch.tensor([3, 1])).tolist() == [4, 2]
    assert_close(model.user_vectors(batch)[2:], model.user_vectors(model.batch([[4]])))
