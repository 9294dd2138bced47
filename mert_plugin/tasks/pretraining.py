"""The fairseq task `mert_pretraining`."""

from typing import Any

from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask, register_task

from mert_plugin.checkpoints.format import stored_symbols
from mert_plugin.config.options import TASK_NAME, TaskOptions
from mert_plugin.config.support import schema
from mert_plugin.data.corpus import Corpus
from mert_plugin.data.layout import Layout


@register_task(TASK_NAME, dataclass=schema(TaskOptions, FairseqDataclass))
class MertPretrainingTask(FairseqTask):
    """Touches no file until a dictionary or a split is asked for, so a checkpoint loads without its corpus."""

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        self.options = TaskOptions.of(cfg)
        self.corpus = Corpus(Layout.of(self.options), self.options)
        self.label_rows: list[int] = []
        self._stored_symbols: dict[str, list[str]] | None = None

    @property
    def symbols(self) -> dict[str, list[str]]:
        """For each label set from files, the symbol of each embedding row."""
        return self.corpus.symbols if self._stored_symbols is None else self._stored_symbols

    @property
    def source_dictionary(self) -> None:
        return None

    @property
    def target_dictionary(self) -> None:
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"symbols": self.symbols}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored_symbols = stored_symbols(state_dict, self.options.label_names)

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        self.label_rows = model.label_rows
        return model

    def load_dataset(self, split: str, **unused: Any) -> None:
        """fairseq asks for the validation split even when validation is off. `corpus` opens splits on first use."""
