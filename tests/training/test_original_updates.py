"""The real trainer, on the presets' own options, against eight updates of the original MERT's trainer."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mert_plugin.config.presets import find_preset, load_preset
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.training.feed import Feed
from tests.gpu import emulator
from tests.gpu.helpers import needs_emulator
from tests.helpers import shared, write_corpus
from tests.runs import UNMERGED, hydra_train, signal_at

CODES, SAMPLES = 60, 32_000
# What the reference made smaller or turned off. All other options are left to the preset.
SHRUNK = (
    *("conv_feature_layers", "encoder_layers", "encoder_embed_dim", "encoder_ffn_embed_dim", "encoder_attention_heads"),
    *("final_dim", "encoder_layerdrop", "dropout_input", "dropout", "attention_dropout"),
)


def with_reference_batches(folder, on_gpu):
    """The loader still runs, but its draws give way to those of the original."""
    inputs, take = {name: torch.from_numpy(each) for name, each in np.load(folder / "inputs.npz").items()}, Feed.take

    def batch(update, index):
        mask, labels = Mask.of(inputs["masks"][update, index].numpy()), inputs["labels"][index].long()
        return Batch.of(inputs["waveform"][index], heard=inputs["mixed"][index], labels=labels, mask=mask)

    def take_reference(feed):
        taken, indices = take(feed), range(feed._world.rank, 2, feed._world.size)
        assert len(taken.batches) == len(indices)
        return taken._replace(batches=[batch((taken.epoch - 1) % 8, index) for index in indices])

    Feed.take = take_reference
    if on_gpu:
        emulator.install()


def write_inputs(reference, folder):
    """A corpus whose epoch is one update, and a checkpoint in the original's layout. Returns the overrides."""
    config, symbols = json.loads((reference / "config.json").read_text()), [str(code) for code in range(CODES)]
    names, data = config["task"]["labels"], write_corpus(folder / "data")
    (data / "train.tsv").write_text(".\n" + "0.wav\t24000\n" * 6)
    for name in names:
        (data / f"dict.{name}.txt").write_text("".join(f"{symbol} 1\n" for symbol in symbols))
        (data / f"train.{name}").write_text(("0 " * 75 + "\n") * 6)
    task_state = {"symbols": {name: ["<s>", "<pad>", "</s>", "<unk>", *symbols] for name in names}}
    state = {"cfg": config, "model": load_file(reference / "weights.safetensors"), "task_state": task_state}
    torch.save(state, folder / "start.pt")
    return [
        *(f"model.{name}={config['model'][name]!r}" for name in SHRUNK),
        *(f"task.data={data}", f"task.labels=[{','.join(names)}]", f"checkpoint.finetune_from_model={folder}/start.pt"),
        *(f"task.max_sample_size={SAMPLES}", "task.min_sample_size=0", f"dataset.max_tokens={3 * SAMPLES}"),
        f"task.batch_hours={6 * SAMPLES / 24000 / 3600}",
        *("lr_scheduler.warmup_updates=3", "optimization.max_update=10", "dataset.disable_validation=true"),
        *("common.log_interval=1", "common.log_format=json", "dataset.num_workers=0", "task.precision=fp32"),
    ]


@pytest.mark.parametrize(("preset", "name"), [("MERT_95M", "post_ln_updates"), ("MERT_330M", "pre_ln_updates")])
@pytest.mark.parametrize(
    ("ranks", "merging", "on_gpu"),
    [
        pytest.param(1, UNMERGED, False, id="accumulated"),
        pytest.param(2, UNMERGED, False, id="two-ranks"),
        pytest.param(1, "optimization.merge_batches=2", True, id="merged-emulated", marks=needs_emulator),
    ],
)
def test_the_trainer_follows_the_originals_updates(tmp_path, preset, name, ranks, merging, on_gpu):
    reference = shared("reference") / name
    argv = ["--config-name", preset, *write_inputs(reference, tmp_path), merging, f"task.run_dir={tmp_path / 'run'}"]
    argv += [f"optimization.lr={load_preset(find_preset(preset)).config['optimization']['lr']}"]  # as from scratch
    argv += [f"common.cpu={not on_gpu}", f"distributed_training.distributed_world_size={ranks}"]
    hooks = {"before_start": (with_reference_batches, reference, on_gpu), "before_update": (signal_at, 8)}
    run = hydra_train(argv, tmp_path / "run", ranks, **hooks).ok(75)

    expected = np.load(reference / "expected.npz")
    logged = {key: [entry[key] for entry in run.logged()] for key in ("loss", "gnorm", "lr")}
    bits = expected["update_loss"].sum(axis=1) / expected["update_sample_size"].sum(axis=1) / math.log(2)
    assert logged["loss"] == pytest.approx(bits, rel=1e-4)
    assert logged["gnorm"] == pytest.approx(expected["update_grad_norm"], rel=1e-4)
    assert logged["lr"][:-1] == pytest.approx(expected["update_lr"][1:])  # the log has the rate of the next update
    start, theirs = (load_file(reference / f"{file}.safetensors") for file in ("weights", "weights_after"))
    ours = run.state()["model"]
    assert ours.keys() == theirs.keys()
    errors = {key: float((ours[key] - theirs[key]).norm() / (theirs[key] - start[key]).norm()) for key in theirs}
    assert {key: error for key, error in errors.items() if not error < 1e-4 and "k_proj.bias" not in key} == {}
