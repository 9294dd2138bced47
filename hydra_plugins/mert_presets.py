"""Lets `--config-name` find the MERT presets from any folder."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

from mert_plugin.config.presets import PRESET_DIR


class MertPresets(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # Hydra puts --config-dir in front of the first provider named "schema". Taking that name lets a user's own
        # MERT_RVQ-VAE_CQT_95M.yaml win over the preset.
        search_path.append(provider="schema", path=f"file://{PRESET_DIR}")
