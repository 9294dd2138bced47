"""What is downloaded, by the hub's real client from a server on loopback."""

import functools
import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

import mert_plugin
from mert_plugin.core.errors import UserError
from tests.encoders.external.models import edit_json
from tests.helpers import MICRO, ROOT, mert

NAME = "someone/model"


@pytest.fixture
def hub(stock, tmp_path, monkeypatch):
    """Serves a copy of the tiny Whisper, and lists the files that were downloaded."""
    folder, downloaded = shutil.copytree(stock("whisper").folder, tmp_path / "served"), []
    for name in ("pytorch_model.bin", "modeling.py"):
        (folder / name).write_text("not to be downloaded")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.send_header(
                *(("ETag", hashlib.md5(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound"))
            )
            self.end_headers()
            return content

        def do_GET(self):
            downloaded.append(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache", "token": False}
        download = functools.partial(huggingface_hub.hf_hub_download, **here)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        yield SimpleNamespace(folder=folder, downloaded=downloaded)
        server.shutdown()


def test_only_the_configs_and_the_safetensors_are_downloaded(hub, stock):
    assert mert_plugin.load(NAME).identity == stock("whisper").encoder.identity
    assert hub.downloaded == ["config.json", "preprocessor_config.json", "model.safetensors"]


def test_one_of_our_exports_still_loads_by_its_hub_name(hub):
    shutil.copytree(export := ROOT / "tests/format_1/fast_export", hub.folder, dirs_exist_ok=True)
    assert mert_plugin.load(NAME).identity == mert_plugin.load(export).identity


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config.json", {"model_type": "bert"}),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Model"}}),
        ("config.json", {"quantization_config": {"quant_method": "bitsandbytes"}}),
        ("preprocessor_config.json", {"feature_extractor_type": "OwnExtractor"}),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, file, change):
    edit_json(hub.folder / file, **change)
    with pytest.raises(UserError, match=NAME):
        mert_plugin.load(NAME)
    assert hub.downloaded[-1] == file


def test_pickled_weights_are_not_downloaded(hub):
    (hub.folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="save_pretrained"):
        mert_plugin.load(NAME)
    assert "pytorch_model.bin" not in hub.downloaded


@pytest.mark.parametrize("command", ["export", "finetune", "predict"])
def test_commands_that_need_our_model_refuse_another_from_its_config(hub, tones, tmp_path, capsys, command):
    rest = {
        "export": [tmp_path / "out"],
        "finetune": [tones / "labels.csv", "--target=register", "--out", tmp_path / "out"],
        "predict": [tones / "0.wav", "--out", tmp_path / "out.csv"],
    }
    status, printed = mert(capsys, command, NAME, *rest[command])
    assert status == 2
    assert f"{NAME} has model_type=whisper. Only MERT, MuQ, MusicFM and plain HuBERT" in printed
    assert hub.downloaded == ["config.json"]


def test_a_dry_run_judges_a_warm_start_by_its_config_alone(hub, capsys):
    def dry_run(preset):
        return mert(capsys, "launch", preset, "--init-from", NAME, "--dry-run")

    assert "model_type=whisper" in dry_run(MICRO)[1]
    shutil.copytree(ROOT / "tests/format_1/export", hub.folder, dirs_exist_ok=True)
    shutil.rmtree(hub.folder.with_name("cache"))
    assert dry_run(MICRO)[0] == 0
    assert "From that model it takes model.encoder_layers=" in dry_run("MERT_95M")[1]
    assert set(hub.downloaded) == {"config.json", "preprocessor_config.json"}
