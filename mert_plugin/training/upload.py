"""From the host to the device, without either waiting for the other."""

import torch
from torch import Tensor

from mert_plugin.data.batches import Batch


class Uploader:
    """Copies from pinned buffers, which torch's allocator reuses, on a stream beside the computation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def tensor(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            return tensor
        return (tensor if tensor.is_pinned() else tensor.pin_memory()).to(self._device, non_blocking=True)

    def batch(self, batch: Batch) -> Batch:
        if self._stream is None:
            return batch
        computation = torch.cuda.current_stream(self._device)

        def upload(tensor: Tensor) -> Tensor:
            copy = self.tensor(tensor)
            copy.record_stream(computation)
            return copy

        with torch.cuda.stream(self._stream):
            batch = batch.map(upload)
        computation.wait_stream(self._stream)
        return batch
