"""Every patch to fairseq and Hydra, each with its reason. `cli.hooks` applies them."""

import dataclasses
import functools
import importlib
import pkgutil
import sys
import traceback
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

# Restore what fairseq, Hydra and antlr need from older Pythons. Each patch is undone once the module has loaded.


@contextmanager
def hashable_dataclasses(module: ModuleType) -> Iterator[None]:
    """Python 3.11 refuses an unhashable default in a dataclass, and these modules use configs as defaults."""
    original = dataclasses.dataclass

    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return lambda cls: dataclass(cls, **options)
        cls = original(cls, **options)
        if cls.__module__ == module.__name__ and cls.__hash__ is None:
            cls.__hash__ = object.__hash__
        return cls

    dataclasses.dataclass = dataclass
    try:
        yield
    finally:
        dataclasses.dataclass = original


@contextmanager
def typing_io(module: ModuleType) -> Iterator[None]:
    """antlr 4.8, and a lexer that it made for Hydra, import TextIO from `typing.io`, which Python 3.13 removed."""
    missing = "typing.io" not in sys.modules
    if missing:
        sys.modules["typing.io"] = typing
    try:
        yield
    finally:
        if missing:
            del sys.modules["typing.io"]


# Patches to Hydra.


@contextmanager
def plugin_scan(module: Any) -> Iterator[None]:
    """Hydra 1.0 loads plugins with `find_module`, which Python 3.12 removed."""
    yield
    if module.__dict__.get("pkgutil") is None or "find_module" not in Path(module.__file__).read_text():
        return
    loader = SimpleNamespace(load_module=importlib.import_module)

    def walk_packages(**arguments: Any) -> Iterator[tuple[Any, str, bool]]:
        for finder, name, is_package in pkgutil.walk_packages(**arguments):
            yield SimpleNamespace(find_module=lambda _: loader, find_spec=finder.find_spec), name, is_package

    module.pkgutil = SimpleNamespace(walk_packages=walk_packages)


@contextmanager
def error_printer(module: Any) -> Iterator[None]:
    """Hydra 1.0 prints errors with `print_exception(etype=...)`, which fails from Python 3.10 on and hides them."""
    yield

    def print_exception(etype: object, value: BaseException, tb: object) -> None:
        traceback.print_exception(value)

    module.print_exception = print_exception


# Patches to fairseq.


@contextmanager
def loadable_dictionaries(module: Any) -> Iterator[None]:
    """torch 2.6 and later refuse the `Dictionary` objects in the checkpoints of HuBERT and the original MERT."""
    yield
    load = module.load_checkpoint_to_cpu

    @functools.wraps(load)
    def load_checkpoint_to_cpu(*arguments: Any, **keywords: Any) -> Any:
        import torch
        from fairseq.data import Dictionary

        with torch.serialization.safe_globals([Dictionary]):
            return load(*arguments, **keywords)

    module.load_checkpoint_to_cpu = load_checkpoint_to_cpu
