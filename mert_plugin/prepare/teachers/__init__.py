"""The offline teachers. Each is imported only when used, since they need torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mert_plugin.prepare.teachers.base import Teacher

TEACHERS = {
    "encodec": "encodec.EncodecTeacher",
    "kmeans": "clustering.KMeansTeacher",
    "melrvq": "clustering.MelRvqTeacher",
}
TEACHERS_FOLDER = "teachers"


def teacher_class(name: str) -> "type[Teacher]":
    module, _, attribute = TEACHERS[name].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
