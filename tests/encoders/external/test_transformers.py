"""Stock transformers encoders, against transformers called directly."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import mert_plugin
from mert_plugin.core.errors import UserError
from tests.encoders.external.models import STOCK, edit_json, noise, save_stock
from tests.encoders.test_attention_kernels import allowed_kernels
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def own_copy(stock, tmp_path):
    return lambda kind: shutil.copytree(stock(kind).folder, tmp_path / kind)


def direct(kind, saved, clip):
    """Return the layers that transformers gives for one clip, each [frames, width]."""
    inputs = saved.extractor(clip.numpy(), sampling_rate=saved.extractor.sampling_rate, return_tensors="pt")
    if kind.startswith("clap"):
        return [saved.model.audio_projection(saved.model.audio_model(**inputs).pooler_output)]
    module = saved.model.get_encoder() if kind == "whisper" else saved.model.base_model
    output = module(**inputs, output_hidden_states=True)
    layers = [layer[0] for layer in (*output.hidden_states[:-1], output.last_hidden_state)]
    if kind == "ast":
        layers = [
            layer[2:].view(12, 19, -1).mean(dim=0)[: ((len(clip) - 400) // 160 - 15) // 10 + 1] for layer in layers
        ]
    return [layer[: len(clip) // 320] for layer in layers] if kind == "whisper" else layers


@pytest.mark.parametrize("kind", STOCK)
def test_every_layer_is_what_transformers_gives(stock, kind):
    saved, clip = stock(kind), noise(16_900)
    assert_close(torch.cat(saved.encoder(clip).layers), torch.stack(direct(kind, saved, clip)), 2e-4)


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2", "wav2vec2-bert", "ast", "clap-fused"])
def test_padding_does_not_change_a_clips_states(stock, kind, device):
    encoder, lengths = mert_plugin.load(stock(kind).folder).to(device), [9000, 16_000, 5150, 9000]
    batch = noise(4, 16_000).to(device)
    states = encoder.states(batch, torch.tensor(lengths))
    for row, length in enumerate(lengths):
        alone = encoder.states(batch[row : row + 1, :length]).last_hidden_state[0]
        assert states.frames[row] == len(alone)
        assert_close(states.last_hidden_state[row, : len(alone)], alone)
        assert not states.last_hidden_state[row, len(alone) :].any()


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2", "wav2vec2-bert", "ast"])
def test_one_frames_worth_of_audio_gives_one_frame(stock, kind):
    encoder = stock(kind).encoder
    states = encoder(noise(encoder.framing.window_samples)).last_hidden_state
    assert states.shape == (1, 1, 16)
    assert states.isfinite().all()


@pytest.mark.parametrize(
    ("kind", "first_layer"),
    [
        ("whisper", lambda model, x: model.conv2(model.conv1(x)).mT),
        ("wav2vec2-large", lambda model, x: model.feature_extractor(x).mT),
        ("ast", lambda model, x: model.embeddings(x)[:, 2:].unflatten(1, (12, -1))[:, 5]),
    ],
)
def test_a_frame_depends_on_the_audio_around_its_time(stock, kind, first_layer):
    encoder, clip = stock(kind).encoder, noise(1, 16_000)
    with torch.enable_grad():
        frame = first_layer(encoder.model, encoder.features(clip.requires_grad_()))[0, 4]
        (reached,) = torch.autograd.grad(frame.square().sum(), clip)[0][0].nonzero(as_tuple=True)
    middle = encoder.framing.first_middle + 4 * encoder.framing.hop_samples
    assert (reached[0] + reached[-1]).item() / 2 == pytest.approx(middle, abs=2)


@pytest.mark.parametrize(("kind", "step", "piece"), [("whisper", 32_000, 32_000), ("ast", 30_400, 32_240)])
def test_audio_longer_than_the_model_takes_is_not_cut_short(stock, kind, step, piece):
    saved, clip = stock(kind), noise(70_000)
    pieces = [direct(kind, saved, clip[start : start + piece])[-1] for start in range(0, len(clip), step)]
    assert_close(saved.encoder(clip).last_hidden_state[0], torch.cat(pieces), 2e-4)


def test_claps_vector_for_long_audio_is_the_mean_of_its_pieces(stock):
    saved, clip = stock("clap"), noise(500_000)
    halves = [direct("clap", saved, half)[0] for half in clip.chunk(2)]
    assert_close(saved.encoder(clip).last_hidden_state[0], sum(halves) / 2)


@pytest.mark.parametrize(
    ("kind", "facts"),
    [
        ("whisper", (16_000, 16, 2, True)),
        ("wav2vec2-large", (8000, 16, 2, True)),
        ("clap", (48_000, 12, 0, False)),
    ],
)
def test_it_knows_its_rate_and_size(stock, kind, facts):
    encoder = stock(kind).encoder
    assert (encoder.sample_rate, encoder.width, encoder.depth, encoder.gives_frames) == facts


def test_only_whispers_encoder_is_kept(stock):
    saved = stock("whisper")
    assert saved.encoder.model.state_dict().keys() == saved.model.get_encoder().state_dict().keys()


def test_spectra_stay_exact_under_autocast(stock):
    encoder, clip, inputs = stock("wav2vec2-bert").encoder, noise(1, 8000), []
    recording = encoder.model.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    with recording, torch.autocast("cpu", torch.bfloat16):
        encoder.states(clip)
    assert torch.equal(inputs[0], encoder.features(clip))


def test_sharded_weights_load(stock, tmp_path):
    save_stock("wav2vec2", tmp_path, max_shard_size="8KB")
    assert not (tmp_path / "model.safetensors").exists()
    assert torch.equal(mert_plugin.load(tmp_path)(noise(800))[1], stock("wav2vec2").encoder(noise(800))[1])


def test_an_extractor_inside_a_processors_config_is_found(own_copy):
    file = (folder := own_copy("wav2vec2-large")) / "preprocessor_config.json"
    (folder / "processor_config.json").write_text(json.dumps({"feature_extractor": json.loads(file.read_text())}))
    file.unlink()
    assert mert_plugin.load(folder).sample_rate == 8000


def test_the_identity_ignores_the_path(stock, own_copy):
    assert mert_plugin.load(own_copy("whisper")).identity == stock("whisper").encoder.identity


def test_the_identity_follows_the_weights(stock, tmp_path):
    save_stock("whisper", tmp_path, seed=1)
    assert mert_plugin.load(tmp_path).identity != stock("whisper").encoder.identity


def test_the_identity_follows_the_extractor(stock, own_copy):
    edit_json((folder := own_copy("wav2vec2")) / "preprocessor_config.json", do_normalize=False)
    assert mert_plugin.load(folder).identity != stock("wav2vec2").encoder.identity


def test_the_untrained_baseline_is_another_model_but_always_the_same(stock):
    encoder = stock("whisper").encoder
    assert encoder.untrained().identity == encoder.untrained().identity != encoder.identity


def test_loading_leaves_the_random_state_alone(stock):
    folder, before = stock("wav2vec2").folder, torch.get_rng_state()
    mert_plugin.load(folder).untrained()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_config_cannot_choose_a_kernel_or_another_file_of_weights(stock, own_copy):
    folder = own_copy("wav2vec2")
    edit_json(folder / "config.json", attn_implementation="none_such", transformers_weights="other.safetensors")
    assert torch.equal(mert_plugin.load(folder)(noise(800))[1], stock("wav2vec2").encoder(noise(800))[1])


def without_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["wav2vec2.encoder.layers.1.attention.q_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def only_pickled(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def with_a_pickled_shard(folder):
    only_pickled(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "pytorch_model.bin"}}')


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without_a_tensor, "do not match its config: encoder.layers.1.attention.q_proj.weight"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=32), "do not match its config"),
        (lambda folder: edit_json(folder / "config.json", conv_stride="wide"), "transformers cannot load"),
        (lambda folder: edit_json(folder / "config.json", auto_map={"AutoModel": "own.Model"}), "never run"),
        (lambda folder: edit_json(folder / "config.json", model_type="bert"), "model_type bert, which is not supp"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "Download or save it again"),
        (only_pickled, "pickled weights .* are not read"),
        (with_a_pickled_shard, "names pytorch_model.bin, which is not a safetensors file"),
    ],
)
def test_a_faulty_folder_is_refused(own_copy, change, message):
    change(folder := own_copy("wav2vec2"))
    with pytest.raises(UserError, match=message):
        mert_plugin.load(folder)


def test_cudnns_attention_is_not_allowed(stock, monkeypatch):
    assert allowed_kernels(stock("whisper").encoder, monkeypatch) == {(False, True)}
