"""The fairseq task `mert_pretraining`."""

from collections.abc import Mapping
from typing import Any

from fairseq.tasks import register_task

from mert_plugin.config.task import TASK_NAME, LabelSet
from mert_plugin.encoders.checkpoints.format import LABEL_KEYS, label_state, stored_label_sets
from mert_plugin.tasks.base import MertTask, MertTaskConfig


@register_task(TASK_NAME, dataclass=MertTaskConfig)
class MertPretrainingTask(MertTask):
    _stored_label_sets: dict[str, LabelSet] | None = None

    @property
    def file_label_sets(self) -> Mapping[str, LabelSet]:
        """The label sets from files: those of the checkpoint that the task was loaded from, or else the corpus's."""
        return self.corpus.label_sets if self._stored_label_sets is None else self._stored_label_sets

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **label_state(self.file_label_sets.values())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({key: value for key, value in state_dict.items() if key not in LABEL_KEYS})
        if any(key in state_dict for key in LABEL_KEYS):
            self._stored_label_sets = stored_label_sets(state_dict, self.options)
            self.corpus.read_as(self._stored_label_sets)
