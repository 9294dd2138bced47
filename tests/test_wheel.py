"""The wheel, built from the sdist, in a fresh environment outside the checkout.

To be quick, that environment borrows this one's dependencies. scripts/check_installs installs them afresh.
"""

import shutil
import subprocess
import sys
import sysconfig

from tests.helpers import ROOT


def test_the_wheel_trains_through_both_entry_points_and_uninstalls(corpus, tmp_path):
    def run(*command):
        result = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    source = shutil.copytree(ROOT, tmp_path / "source", ignore=_not_source)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    python, (site,) = tmp_path / "env/bin/python", (tmp_path / "env").glob("lib/python*/site-packages")
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-deps", "--no-index", *(tmp_path / "dist").glob("*.whl"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # the .pth files there are not read

    assert run(python, "-c", "import mert_plugin; print(mert_plugin.__file__)").startswith(str(site))
    assert (site / "mert_plugin/py.typed").is_file()
    short = [
        "optimization.max_update=1",
        "task.max_sample_size=9600",
        "task.min_sample_size=9600",
        f"task.data={corpus}",
    ]
    command = shutil.which("fairseq-hydra-train", path=sysconfig.get_path("scripts"))
    assert "Finished at update 1" in run(python, command, "--config-name", "MERT_tiny", *short)
    assert "Finished at update 1" in run(tmp_path / "env/bin/mert", "launch", "MERT_tiny", "--run-dir=other", *short)
    (hook := site / "mert_plugin_hook.pth").rename(tmp_path / "unread.pth")  # as after `pip install --target`
    launch = ("-m", "mert_plugin.launch", "MERT_tiny", "--run-dir=unhooked", *short)
    assert "Finished at update 1" in run(python, *launch)
    (tmp_path / "unread.pth").rename(hook)
    (site / "borrowed.pth").unlink()
    run(*pip, "uninstall", "--yes", "mert_plugin")
    assert not list(site.rglob("*mert*"))


def _not_source(folder, names):
    at_top = folder == str(ROOT)
    return [name for name in names if at_top and (name[0] == "." or name in ("data", "runs", "build") or "egg" in name)]
