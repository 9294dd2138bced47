"""Modules that take something from the corpus once, before training, and keep it in buffers."""

from collections.abc import Callable, Iterator
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

# Gives a number of training clips, and then those clips, each [samples].
Examples = Callable[[], tuple[int, Iterator[Tensor]]]


@runtime_checkable
class Fitted(Protocol):
    def fit_to(self, examples: Examples) -> None: ...

    def state_dict(self) -> dict[str, Tensor]: ...


def fitted_tensors(model: nn.Module) -> dict[Fitted, list[str]]:
    """Each such module of `model`, with the names of its tensors there."""
    return {
        module: [f"{name}.{key}" for key in module.state_dict()]
        for name, module in model.named_modules()
        if isinstance(module, Fitted)
    }
