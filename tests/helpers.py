"""What tests in several folders share."""

import copy
import functools
import http.server
import os
import re
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from mert_plugin.cli.main import main
from mert_plugin.config.model import ModelOptions
from mert_plugin.config.task import LabelSet, TaskOptions, code_symbols
from mert_plugin.dsp.synthesis import synthesise
from mert_plugin.encoders.checkpoints.migration import renamed
from mert_plugin.launch.plan import Request, make_plan

ROOT = Path(__file__).resolve().parents[1]
MICRO = ROOT / "tests" / "micro.yaml"
FAST = ROOT / "tests" / "fast.yaml"
CNN = ROOT / "tests" / "cnn.yaml"
SONGS = ROOT / "tests" / "songs.yaml"


def shared(name):
    folder = Path(os.environ.get("MERT_SHARED", ROOT.parent / "shared")) / name
    if not folder.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return folder


def assert_close(actual, expected, tolerance=1e-4, name=""):
    """Within `tolerance` of the expected tensor's largest magnitude."""
    actual, expected = (torch.as_tensor(value).detach().cpu().double() for value in (actual, expected))
    assert actual.shape == expected.shape, name
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max(), name


def assert_gradients_close(model, expected, zero_in_theory=("k_proj.bias",)):
    """`expected` has the original's names."""
    gradients = renamed({name: p.grad for name, p in model.named_parameters()}, is_fine_tuned=False, for_file=True)
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        if name.endswith(zero_in_theory):
            assert gradient.abs().max() < 1e-4, name
        else:
            assert_close(gradient, expected[name], name=name)


def mert(capsys, *arguments):
    """Run a command in this process. Returns its status and all that it printed."""
    status = main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    return status, printed.err + printed.out


def tone(seconds, rate_hz=24000, frequency_hz=440.0):
    return (0.5 * np.sin(2 * np.pi * frequency_hz * np.arange(round(seconds * rate_hz)) / rate_hz)).astype(np.float32)


@functools.cache
def _model_config(preset):
    return make_plan(Request(str(preset)), {}, for_this_machine=False).run.config["model"]


def micro_options(preset=MICRO, **changes):
    return ModelOptions.of({**copy.deepcopy(_model_config(preset)), **changes})


def pretrainer(options, rows):
    """With label sets of so many embedding rows, by name."""
    from mert_plugin.models.mert import MertModel

    task = TaskOptions(labels=list(rows), label_rate=options.label_rate, sample_rate=24000)
    sets = {name: LabelSet(name, options.label_rate, code_symbols(count - 4)) for name, count in rows.items()}
    return MertModel(vars(options), SimpleNamespace(options=task, file_label_sets=sets))


def criterion_for(model, masked=1.0, unmasked=0.0, weights=(10, 1)):
    from mert_plugin.criterions.mert import MertCriterion

    task = SimpleNamespace(options=SimpleNamespace(label_names=[each.name for each in model.label_sets]))
    cfg = {"pred_masked_weight": masked, "pred_nomask_weight": unmasked, "loss_weights": list(weights)}
    return functools.partial(MertCriterion(cfg, task), model)


def write_corpus(folder, clips=14):
    """Music with the random label sets `a` and `b`; the training clips also as two shards."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, music = np.random.default_rng(0), synthesise(np.random.default_rng(0), 0.5 * clips + 5)
    lengths = [8000 if index % 5 == 4 else 24000 for index in range(clips + 3)]
    for index, samples in enumerate(lengths):
        soundfile.write(folder / f"{index}.wav", music[12000 * index :][:samples], 24000, subtype="FLOAT")
    train = range(clips)
    splits = {"train": train, "valid": range(clips, clips + 3), "train_0_2": train[::2], "train_1_2": train[1::2]}
    for split, rows in splits.items():
        (folder / f"{split}.tsv").write_text(".\n" + "".join(f"{row}.wav\t{lengths[row]}\n" for row in rows))
    for name, size in (("a", 12), ("b", 7)):
        lines = [" ".join(map(str, rng.integers(size, size=samples // 320))) + "\n" for samples in lengths]
        (folder / f"dict.{name}.txt").write_text("".join(f"{code} 1\n" for code in range(size)))
        for split, rows in splits.items():
            (folder / f"{split}.{name}").write_text("".join(lines[row] for row in rows))
    return folder


def prepare(capsys, *arguments):
    status, printed = mert(capsys, "prepare", *arguments)
    assert status == 0, printed
    return printed


def files_of(folder):
    """The content of every file below `folder` that is not hidden, by its relative path."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {str(name): (folder / name).read_bytes() for name in names if not any(p[0] == "." for p in name.parts)}


@contextmanager
def web_server(folder, fails=lambda path: False):
    """Serves a folder on loopback, with ranges. Where `fails` holds, it closes the connection without an answer."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if fails(self.path):
                return
            if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
                super().do_GET()
                return
            content = Path(self.translate_path(self.path)).read_bytes()[int(span[1]) : int(span[2] or 2**40) + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
