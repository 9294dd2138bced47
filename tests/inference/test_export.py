import dataclasses
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import mert_plugin
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.encoders.checkpoints.format import Checkpoint, checkpoint_state
from tests.helpers import assert_close, mert, micro_options, pretrainer, shared
from tests.runs import train


def saved(path, normalize=False, **changes):
    torch.manual_seed(0)
    options, task = micro_options(**changes), TaskOptions(labels=["rq_0"], sample_rate=24000, normalize=normalize)
    weights = pretrainer(options, {"rq_0": 20}).state_dict()
    weights |= {name: (t + 0.1 * torch.randn_like(t)).half() for name, t in weights.items() if t.is_floating_point()}
    config = {"model": dataclasses.asdict(options), "task": {"_name": "mert_pretraining", **dataclasses.asdict(task)}}
    torch.save(checkpoint_state(Checkpoint("", options, task, weights, config=config)), path)
    return path


def export(capsys, source, folder):
    status, printed = mert(capsys, "export", source, folder)
    assert status == 0, printed
    return printed


@pytest.mark.parametrize("name", ["post_ln", "pre_ln"])
def test_stock_transformers_reproduces_the_references(name, tmp_path, capsys):
    expected = np.load(shared("reference") / name / "expected.npz")
    export(capsys, shared("reference") / name / "checkpoint.pt", tmp_path)
    waveform = torch.from_numpy(expected["waveform"])
    assert_close(transformers.AutoModel.from_pretrained(tmp_path)(waveform).last_hidden_state, expected["final"])
    assert_close(torch.stack(mert_plugin.load(tmp_path)(waveform).hidden_states[1:]), expected["layers"])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"layer_norm_first": True, "extractor_mode": "layer_norm", "conv_bias": True, "normalize": True},
        {"encoder_embed_dim": 8},
    ],
    ids=str,
)
def test_an_export_is_a_hubert_model_with_the_same_states(tmp_path, capsys, changes):
    checkpoint, folder = saved(tmp_path / "half.pt", **changes), tmp_path / "out"
    export(capsys, checkpoint, folder)
    model, loading = transformers.AutoModel.from_pretrained(folder, output_loading_info=True)
    assert type(model) is transformers.HubertModel and not loading["missing_keys"] and not loading["unexpected_keys"]
    torch.manual_seed(0)
    waveform = 0.5 * torch.randn(9000) + 0.1  # in quieter audio, the extractor's smaller epsilon would show
    inputs = transformers.AutoFeatureExtractor.from_pretrained(folder)(
        waveform.numpy(), sampling_rate=24000, return_tensors="pt"
    )
    expected = mert_plugin.load(checkpoint)(waveform)
    assert_close(model(**inputs).last_hidden_state, expected.last_hidden_state)
    assert_close(
        torch.stack(mert_plugin.load(folder)(waveform).hidden_states), torch.stack(expected.hidden_states), 1e-6
    )
    assert "AutoModel" in (folder / "README.md").read_text()


def test_an_export_that_differs_or_would_overwrite_is_refused(tmp_path, capsys, monkeypatch):
    checkpoint = saved(tmp_path / "model.pt")
    assert "holds something other" in mert(capsys, "export", checkpoint, tmp_path)[1]
    monkeypatch.setattr(transformers.HubertModel, "eval", transformers.HubertModel.train)
    status, printed = mert(capsys, "export", checkpoint, tmp_path / "out")
    assert status == 2 and "differs" in printed and list(tmp_path.iterdir()) == [checkpoint]


def test_a_second_export_renews_the_card_unless_it_was_edited(tmp_path, capsys, caplog):
    card = tmp_path / "out/README.md"
    for layers in (3, 2):
        export(capsys, saved(tmp_path / "model.pt", encoder_layers=layers), card.parent)
        assert f"It has {layers} layers" in card.read_text() and "edited" not in caplog.text
    card.write_text(mine := card.read_text() + "Trained on my records.\n")
    export(capsys, saved(tmp_path / "model.pt"), card.parent)
    assert card.read_text() == mine and "has been edited" in caplog.text


def test_numpy_audio_gives_the_states_of_tensors(tmp_path):
    model, audio = mert_plugin.load(saved(tmp_path / "model.pt")), np.random.default_rng(0).normal(size=9000)[::-1]
    expected = model(torch.tensor(audio.copy())).last_hidden_state
    for given in (audio, audio[None], [audio], audio.astype(np.float32)):
        assert torch.equal(model(given).last_hidden_state, expected)
    with pytest.raises(ValueError, match="floating"):
        model((audio * 1000).astype(np.int16))


def test_a_folder_with_some_other_checkpoint_names_it(tmp_path):
    saved(tmp_path / "mine.pt")
    with pytest.raises(UserError, match=r"such as .*mine\.pt"):
        mert_plugin.load(tmp_path)


def test_the_published_layout_loads_and_warm_starts(corpus, tmp_path):
    """HuBERT's names in a .bin file, with the old spelling of the weight norm and MERT's own model type."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.HubertConfig(
        conv_dim=[8] * 7, num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2, **sizes
    )
    model, folder, waveform = transformers.HubertModel(config).eval(), tmp_path / "published", torch.randn(1, 9000)
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    weights = {re.sub("|".join(old), lambda match: old[match[0]], name): t for name, t in model.state_dict().items()}
    folder.mkdir()
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(
        json.dumps({**config.to_dict(), "model_type": "mert_model", "sample_rate": 24000})
    )
    assert_close(mert_plugin.load(folder)(waveform).last_hidden_state, model(waveform).last_hidden_state)
    run = train(corpus, tmp_path / "run", f"checkpoint.finetune_from_model={folder}", stop_at=1).ok(75)
    assert_close(mert_plugin.load(run.folder)(waveform).last_hidden_state, model(waveform).last_hidden_state)
    del weights["encoder.pos_conv_embed.conv.weight_v"]
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="weight_v"):
        mert_plugin.load(folder)


def test_a_hub_name_loads_from_the_hubs_cache_without_fairseq(tmp_path, capsys):
    repository = tmp_path / "hub/models--someone--music"
    export(capsys, saved(tmp_path / "model.pt"), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    code = "import sys, mert_plugin; print(mert_plugin.load('someone/music').training, 'fairseq' in sys.modules)"
    environ = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environ, text=True) == "False False\n"


def test_a_clip_does_not_depend_on_its_batch_mates(tmp_path, device):
    model, clips = (
        mert_plugin.load(saved(tmp_path / "model.pt")).to(device),
        [torch.randn(n) for n in (9000, 4000, 9000)],
    )
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=7)
    for together in (model(clips), model(padded, [9000, 4000, 9000])):
        assert together.frames.tolist() == [27, 12, 27] and len(together.hidden_states) == 4
        for clip, states, frames in zip(clips, together.last_hidden_state, together.frames):
            assert_close(states[:frames], model(clip).last_hidden_state[0], 1e-5)


@pytest.mark.parametrize("changes", [{}, {"audio_extract_type": "melspec"}, {"extractor_mode": "layer_norm"}], ids=str)
@pytest.mark.parametrize(("cast", "tolerance"), [("bfloat16", 0.1), ("half", 0.02), ("double", 1e-5)])
def test_a_loaded_model_runs_in_any_floating_type(tmp_path, changes, cast, tolerance, device):
    model = mert_plugin.load(saved(tmp_path / "model.pt", **changes)).to(device)
    clips = [0.2 * torch.randn(9000), 0.2 * torch.randn(5000)]
    expected = model(clips).last_hidden_state
    dtype = getattr(expected, cast)().dtype
    for given in (clips, [clip.to(dtype) for clip in clips]):
        states = getattr(model, cast)()(given).last_hidden_state
        assert states.dtype == dtype
        assert_close(states, expected, tolerance)
