"""Calls `mert_plugin.cli.hooks` when, and only when, fairseq or Hydra is imported.

A .pth file imports this at every start of Python, because `fairseq-hydra-train` imports fairseq before any plugin.
It therefore imports nothing but `sys`. `mert_plugin` imports it too, so our own commands work without that file.
"""

import sys

_PACKAGES = ("fairseq", "fairseq_cli", "hydra", "antlr4")


class MertFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name == "omegaconf":
            # Hydra's first import. pytest loads Hydra as a plugin, through a finder that it puts in front of this one.
            sys.meta_path.sort(key=lambda finder: finder is not self)
        if name.partition(".")[0] not in _PACKAGES:
            return None
        from mert_plugin.cli.hooks import corrected_spec

        return corrected_spec(name, path, [finder for finder in sys.meta_path if finder is not self])


sys.meta_path.insert(0, MertFinder())  # type: ignore[arg-type]
