"""The two build steps that setup.cfg cannot express: the import hook's .pth file, and the presets."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable build discards build_lib; install_lib is the root of the wheel that it makes.
            root = Path(self.get_finalized_command("install").install_lib)
        else:
            root = Path(self.build_lib)
            shutil.copytree("config/pretrain", root / "mert_plugin/config/pretrain", dirs_exist_ok=True)
        (root / "mert_plugin_hook.pth").write_text("import mert_plugin_hook\n")


setup(cmdclass={"build_py": BuildWithHook})
