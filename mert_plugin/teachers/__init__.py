"""Teachers turn audio into discrete codes. Each is imported only when it is used, since it needs torch."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from mert_plugin.core.errors import UserError

if TYPE_CHECKING:
    from mert_plugin.teachers.base import Teacher

T = TypeVar("T", bound="type[Teacher]")

CORPUS_TEACHERS = ("encodec", "kmeans", "melrvq", "model")
CORPUS_HOP_SAMPLES = 320  # of the labels that `mert prepare` writes
_MODULES = {
    "encodec": "mert_plugin.teachers.encodec",
    "kmeans": "mert_plugin.teachers.clustering",
    "melrvq": "mert_plugin.teachers.clustering",
    "model": "mert_plugin.teachers.model",
    "muq": "mert_plugin.teachers.projections",
    "rq": "mert_plugin.teachers.projections",
}
_TEACHERS: "dict[str, type[Teacher]]" = {}


class TeacherModel(NamedTuple):
    """--teacher-model and --teacher-layer."""

    name: str
    layer: int | None = None


def register_teacher(name: str) -> Callable[[T], T]:
    """Register a teacher, to be selected with `mert prepare --teacher` or `task.online_teachers`."""

    def register(teacher: T) -> T:
        is_taken = name in _TEACHERS or _MODULES.get(name, teacher.__module__) != teacher.__module__
        if is_taken or not name.isalnum():
            raise UserError(f"Give the teacher {teacher.__name__} a new name of letters and digits, not {name!r}.")
        teacher.name, _TEACHERS[name] = name, teacher
        return teacher

    return register


def is_known(name: str) -> bool:
    return name in _MODULES or name in _TEACHERS


def teacher_class(name: str) -> "type[Teacher]":
    if not is_known(name):
        raise UserError(
            f"There is no teacher {name}, only {', '.join(dict.fromkeys([*CORPUS_TEACHERS, *_TEACHERS]))}. For one of "
            "your own, name its folder in --user-dir or common.user_dir."
        )
    if name in _MODULES:
        importlib.import_module(_MODULES[name])
    return _TEACHERS[name]
