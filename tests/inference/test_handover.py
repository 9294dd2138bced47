"""An export as other people use it: in their version of transformers, in their precision, on their machine."""

import ast
import inspect
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mert_plugin
from mert_plugin.cli.main import main
from mert_plugin.config.task import TaskOptions
from mert_plugin.core.errors import UserError
from mert_plugin.dsp.spectra import fitted_tensors
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders.checkpoints.format import Checkpoint, checkpoint_state
from mert_plugin.encoders.checkpoints.sources import read_source
from mert_plugin.encoders.family import Backbone
from mert_plugin.inference.export.remote_code import CODE_FILES, standalone_source
from tests.helpers import CNN, FAST, ROOT, assert_close, files_of, mert, micro_options, prepare, tone
from tests.inference.fine_tuned import saved_fine_tuned
from tests.prepare.test_teachers import codec  # noqa: F401
from tests.runs import train

OLDEST = ("transformers==4.50.0", "huggingface_hub==0.36.2", "tokenizers==0.21.4")
MUQ = {"audio_extract_type": "muq", "mel_bins": 32, "subsampler_channels": 4, "depthwise_conv_kernel_size": 5}
MODELS = {
    "conformer": {"preset": FAST},
    "muq": MUQ,
    "mel_cnn": {"preset": CNN},
    "melspec": {"audio_extract_type": "melspec"},
    "cqt": {"feature_extractor_cqt": True},
    "deepnorm": {"deepnorm": True, "encoder_embed_dim": 8},  # as wide as its front end, so without a projection
}
MUSIC = synthesise(np.random.default_rng(0), 21).astype(np.float32)
NOISE = np.random.default_rng(0).choice(np.float32([-1, 1]), 9000)
CLIPS = [MUSIC[:48000], MUSIC[:9590], np.zeros(5000, np.float32), NOISE, 2 * tone(0.5, frequency_hz=11000)]
WITHOUT_US = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["mert_plugin", "fairseq", "hydra", "omegaconf", "torchaudio", "sklearn"]))
import torch, transformers
clips, results = torch.load("clips.pt"), {"version": transformers.__version__}
for folder in sys.argv[1:]:
    names = {"waveform": clips[0].numpy()}
    code = pathlib.Path(folder, "README.md").read_text().split("```python")[-1].split("```")[0]
    exec(code.replace("THIS_FOLDER", folder), names)
    if "answers" in names:
        results[folder] = names["answers"]
        continue
    inputs = names["extractor"](clips, sampling_rate=24000, return_tensors="pt")
    half = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True, torch_dtype=torch.bfloat16)
    results[folder] = [model(**inputs, output_hidden_states=True).hidden_states for model in (names["model"], half)]
torch.save(results, "results.pt")
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """By name, the checkpoint and its export."""
    folder, found = tmp_path_factory.mktemp("exports"), {}
    for name, changes in MODELS.items():
        torch.manual_seed(0)
        options = micro_options(**changes)
        task, model = TaskOptions(labels=[], sample_rate=24000, normalize=name == "deepnorm"), Backbone(options, 24000)
        for module in fitted_tensors(model):
            module.fit_to(lambda: (1, [torch.from_numpy(MUSIC)]))
        model.states(torch.from_numpy(MUSIC[None]))  # so that the batch norms have statistics of their own
        checkpoint = Checkpoint("", options, task, model.state_dict()).for_sharing()
        torch.save(checkpoint_state(checkpoint), folder / f"{name}.pt")
        found[name] = folder / f"{name}.pt", folder / name
        assert main(["export", *map(str, found[name])]) == 0
    return found


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    checkpoint = saved_fine_tuned(tmp_path_factory.mktemp("classifier") / "model.pt", "tags", preset=FAST)
    assert main(["export", str(checkpoint), str(checkpoint.parent / "tags")]) == 0
    return checkpoint, checkpoint.parent / "tags"


def oldest_transformers(request):
    """pip fetches that version into pytest's cache, the first time."""
    library = request.config.cache.mkdir("-".join(OLDEST).replace("==", "-"))
    if not (library / "whole").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target"]
        staged = library / f"part-{os.getpid()}"
        subprocess.run([*pip, staged, *OLDEST], check=True)
        try:
            staged.rename(library / "whole")
        except OSError:  # another worker was first
            shutil.rmtree(staged)
    return library / "whole"


def in_transformers(folder, **options):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=True)
    return extractor, transformers.AutoModel.from_pretrained(folder, trust_remote_code=True, **options)


def assert_each_clip_as_alone(states, checkpoint, tolerance=1e-4):
    if checkpoint.stem == "deepnorm" and states[0].dtype == torch.bfloat16:
        tolerance = 0.06  # its scaled residual stream carries each layer's rounding to the end
    model = mert_plugin.load(checkpoint)
    for row, clip in enumerate(CLIPS):
        expected = torch.cat(model(clip).layers)
        assert_close(torch.stack(states)[:, row, : expected.shape[1]], expected, tolerance, f"{checkpoint} clip {row}")


@pytest.mark.parametrize("version", [pytest.param("4.50.0", marks=pytest.mark.long), transformers.__version__])
def test_the_cards_run_without_this_package(exports, classifier, version, request, tmp_path):
    assert f"{OLDEST[0].replace('==', '>=').removesuffix('.0')}\n" in (ROOT / "setup.cfg").read_text()
    environ = {"PYTHONPATH": str(oldest_transformers(request))} if version == "4.50.0" else {}
    torch.save([torch.from_numpy(clip) for clip in CLIPS], tmp_path / "clips.pt")
    command = [sys.executable, "-c", WITHOUT_US, *(folder for _, folder in (*exports.values(), classifier))]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | environ, stdin=subprocess.DEVNULL)
    results = torch.load(tmp_path / "results.pt")
    assert results["version"] == version
    for checkpoint, folder in exports.values():
        for states, tolerance in zip(results[str(folder)], (1e-4, 0.03)):
            assert_each_clip_as_alone(states, checkpoint, tolerance)
    scores = {each["label"]: each["score"] for each in results[str(classifier[1])]}
    assert scores == pytest.approx(mert_plugin.load(classifier[0]).predict(CLIPS[0], 24000).scores, rel=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_code_is_the_packages_own_and_imports_only_torch_and_transformers(exports, name):
    code = "".join((exports[name][1] / file).read_text() for file in CODE_FILES)
    assert inspect.getsource(Backbone) in code
    assert inspect.getsource(type(mert_plugin.load(exports[name][0]).encoder)) in code
    statements = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in statements}
    assert imported - sys.stdlib_module_names == {"numpy", "torch", "transformers"}
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", exports[name][1]]
    subprocess.run(lint, check=True)  # no name is undefined, even on a path that only a GPU takes


def test_two_definitions_of_one_name_are_not_gathered():
    with pytest.raises(NameError, match="MertModel from both"):
        standalone_source(
            [(f"mert_plugin.{name}", "MertModel") for name in ("models.mert", "inference.export.modeling")]
        )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.005), (torch.bfloat16, 0.03)])
def test_a_model_and_its_inputs_can_be_cast_to_half_precision(exports, name, dtype, tolerance, device):
    extractor, model = in_transformers(exports[name][1])
    inputs = extractor(CLIPS, sampling_rate=24000, return_tensors="pt").to(device=device, dtype=dtype)
    states = model.to(device, dtype)(**inputs, output_hidden_states=True).hidden_states
    assert states[0].dtype == dtype
    assert_each_clip_as_alone([state.cpu() for state in states], exports[name][0], tolerance)


def test_long_audio_is_not_cut_and_each_clips_frames_are_marked(exports):
    extractor, model = in_transformers(exports["conformer"][1])
    output = model(**extractor([MUSIC, MUSIC[:1025]], sampling_rate=24000, return_tensors="pt"))
    assert output.frame_mask.sum(dim=1).tolist() == [524, 1]
    assert_close(output.last_hidden_state[:1], mert_plugin.load(exports["conformer"][0])(MUSIC).last_hidden_state)


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (NOISE, {"sampling_rate": 44100}, "from 44100 Hz to 24000 Hz"),
        (NOISE, {"sampling_rate": None}, "Give the audio's sampling_rate"),
        ([np.stack([NOISE, NOISE])], {}, "mono"),
        (np.stack([NOISE, NOISE], axis=1), {}, "mono"),
        (NOISE.astype(np.int16), {}, "floating-point"),
        (NOISE * np.nan, {}, "finite"),
        ([NOISE, NOISE[:1024]], {}, "at least 1025 samples"),
        ([], {}, "at least 1025 samples"),
    ],
)
def test_audio_that_would_give_a_wrong_result_is_refused(exports, audio, options, message):
    extractor, model = in_transformers(exports["conformer"][1])
    with pytest.raises(ValueError, match=message):
        model(**extractor(audio, **{"sampling_rate": 24000, "return_tensors": "pt", **options}))


def test_the_model_refuses_padding_in_front_and_rounded_audio(exports):
    extractor, model = in_transformers(exports["conformer"][1])
    inputs = extractor(CLIPS, sampling_rate=24000, return_tensors="pt", return_attention_mask=False)
    with pytest.raises(ValueError, match="padding at the end"):
        model(inputs.input_values.flip(1), inputs.attention_mask.flip(1))
    with pytest.raises(ValueError, match="in float32"):
        model(inputs.input_values.bfloat16())


@pytest.mark.parametrize("name", ["conformer", "muq"])
def test_a_new_head_trains_in_transformers_and_the_saved_model_loads_here(exports, name, tmp_path):
    extractor, _ = in_transformers(folder := exports[name][1])
    auto, inputs = transformers.AutoModelForAudioClassification, extractor(CLIPS[:2], 24000, return_tensors="pt")
    model = auto.from_pretrained(folder, trust_remote_code=True, num_labels=2).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(8):
        optimizer.zero_grad()
        (loss := model(**inputs, labels=torch.tensor([0, 1])).loss).backward()
        losses.append(loss.item())
        optimizer.step()
    assert losses[-1] < losses[0] == pytest.approx(np.log(2))
    model.eval().save_pretrained(tmp_path)
    assert_close(auto.from_pretrained(tmp_path, trust_remote_code=True)(**inputs).logits, model(**inputs).logits)
    theirs = model(inputs.input_values[:1], output_hidden_states=True).hidden_states[-1]
    assert_close(mert_plugin.load(tmp_path)(CLIPS[0]).last_hidden_state, theirs)


@pytest.mark.parametrize("name", MODELS)
def test_our_reader_gets_the_weights_back_bit_for_bit_and_runs_no_code(exports, name, tmp_path):
    checkpoint, folder = exports[name][0], shutil.copytree(exports[name][1], tmp_path / "export")
    for file in CODE_FILES:
        (folder / file).write_text("raise SystemExit")
    ours, expected = mert_plugin.load(folder).state_dict(), read_source(checkpoint).weights
    for weights in (ours, expected) if name == "muq" else ():
        del weights["mask_emb"]  # which MuQ does not use
    torch.testing.assert_close(dict(ours), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("export", "states"),
    [
        *((f"format_{number}/fast_export", None) for number in (1, 2, 4)),
        ("format_3/wide_fast_export", "format_3/wide_fast_states.pt"),
        ("format_3/melspec_export", "format_3/melspec_states.pt"),
    ],
)
def test_a_stored_export_opens_and_exporting_it_gives_it_its_code(export, states, tmp_path, capsys):
    frozen = torch.load(ROOT / "tests/format_1/fast_states.pt")
    waveform, expected = frozen["waveform"], torch.load(ROOT / "tests" / states) if states else frozen["final"]
    assert_close(mert_plugin.load(ROOT / "tests" / export)(waveform).last_hidden_state, expected)
    assert mert(capsys, "export", ROOT / "tests" / export, tmp_path)[0] == 0
    assert_close(in_transformers(tmp_path)[1](torch.atleast_2d(waveform)).last_hidden_state, expected)


@pytest.mark.parametrize("export", ["format_2/fast_export", "format_3/wide_fast_export"])
@pytest.mark.parametrize(
    "tensor",
    [
        *(f"subsampler.{name}" for name in ("dense_0.bias", "conv_0.weight", "conv_1.bias")),
        "subsampler.dense_1.weight",
        "layers.0.conv.norm.running_mean",
    ],
)
def test_a_stored_lasr_export_that_was_trained_further_is_refused(tmp_path, export, tensor):
    folder = shutil.copytree(ROOT / "tests" / export, tmp_path / "changed")
    weights = {key: value.clone() for key, value in load_file(ROOT / "tests" / export / "model.safetensors").items()}
    weights[tensor] += 0.01
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(UserError, match="changed after its export"):
        mert_plugin.load(folder)


def test_an_export_has_no_path_of_this_machine_and_its_encodec_is_still_known(
    own_corpus,
    codec,  # noqa: F811
    tmp_path,
    capsys,
    monkeypatch,
):
    fresh, other = (shutil.copytree(own_corpus, tmp_path / name) for name in ("fresh", "other"))
    prepare(capsys, own_corpus, "--teacher", "encodec", "--teacher-model", codec[1])
    run = train(own_corpus, tmp_path / "run", "task.labels=[encodec_0]", "optimization.max_update=1").ok()
    export = tmp_path / "export"
    assert mert(capsys, "export", run.folder, export, "--with-heads")[0] == 0
    assert [name for name, content in files_of(export).items() if bytes(tmp_path.parent) in content] == []

    theirs = shutil.copytree(codec[1], tmp_path / "theirs")
    prepare(capsys, fresh, "--teacher-from", export, "--teacher", "encodec", "--teacher-model", theirs)
    assert (fresh / "train.encodec_0").read_text() == (own_corpus / "train.encodec_0").read_text()

    different = transformers.EncodecModel.from_pretrained(theirs)
    different.quantizer.layers[0].codebook.embed += 1
    different.save_pretrained(tmp_path / "different")
    monkeypatch.setattr("mert_plugin.teachers.encodec.DEFAULT_MODEL", str(tmp_path / "different"))
    status, printed = mert(capsys, "prepare", other, "--teacher-from", export)
    assert status == 2 and "Give that model with --teacher-model" in printed
