"""Transpose each clip of a batch by resampling, as on a tape: pitch and tempo change together.

A clip's speed is `step / BLOCK`, so every block of output is its input times the same matrix of windowed sincs. The
whole batch is then one batched matrix product.
"""

import torch
from torch import Tensor

from mert_plugin.dsp.products import plain_linear

BLOCK = 256  # output samples; one step more is about 7 cents higher
MARGIN = 48  # the filter's half-width, in input samples
_KAISER_BETA = 8.0  # 80 dB down in the stop band
_CUTOFF = 0.95  # of the lower Nyquist frequency, so that the stop band begins there


def step_for(semitones: float) -> int:
    return round(BLOCK * 2 ** (semitones / 12))


def _filters(steps: Tensor, inputs: int) -> Tensor:
    """Build filters [clips, inputs, BLOCK]: the weight of each input sample in each output sample of a block."""
    reach, device = MARGIN * BLOCK, steps.device
    distances = torch.arange(reach + 1, device=device) / BLOCK
    window = torch.special.i0(_KAISER_BETA * (1 - (distances / MARGIN).square()).clamp(min=0).sqrt())
    window = (window - window[-1]) / (window[0] - window[-1])
    cutoffs = torch.where(steps == BLOCK, 1.0, (BLOCK / steps).clamp(max=1) - (1 - _CUTOFF))[:, None]
    responses = cutoffs * torch.sinc(cutoffs * distances) * window
    # Output sample q lies at q × step / BLOCK, so in 1 / BLOCK of a sample every distance is a whole number.
    sources = torch.arange(-reach, inputs * BLOCK - reach, BLOCK, device=device)[:, None]
    targets = steps[:, None, None] * torch.arange(BLOCK, device=device)
    return responses.gather(1, (sources - targets).abs_().clamp_(max=reach).flatten(1)).view(len(steps), inputs, BLOCK)


def transposed(audio: Tensor, starts: Tensor, steps: Tensor, samples: int, longest_step: int) -> Tensor:
    """Resample the clips that begin at `starts` in the flat `audio`, to float32 [clips, samples].

    `audio` must have `MARGIN` samples before each start, and `longest_step + 2 × MARGIN` after the last clip's end.
    Beyond a clip's end, the result holds whatever follows it in `audio`.
    """
    inputs = longest_step + 2 * MARGIN
    firsts = starts[:, None] - MARGIN + steps[:, None] * torch.arange(-(-samples // BLOCK), device=audio.device)
    blocks = audio.unfold(0, inputs, 1)[firsts.clamp_(max=len(audio) - inputs)]
    pairs = blocks.float(), _filters(steps, inputs)
    products = torch.stack([plain_linear(x, own.T) for x, own in zip(*pairs)]) if audio.is_cpu else torch.bmm(*pairs)
    return products.flatten(1)[:, :samples]
