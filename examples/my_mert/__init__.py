"""A user_dir. Importing a module registers what it holds."""

from . import criterion, encoder, model, task, teacher

__all__ = ["criterion", "encoder", "model", "task", "teacher"]
