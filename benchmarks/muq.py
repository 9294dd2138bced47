"""One update of MuQ, against transformers' Wav2Vec2-Conformer behind a plain subsampler in fp32, as it is published.

Both sides get the same masked clips, compute the same codes, and step the same optimiser.
"""

import argparse
import functools
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Wav2Vec2ConformerConfig
from transformers.models.wav2vec2_conformer.modeling_wav2vec2_conformer import Wav2Vec2ConformerEncoder

from benchmarks.timing import DEVICE, in_turn, machine, seconds
from mert_plugin.config.model import ModelOptions
from mert_plugin.core.processes import keep_freed_memory
from mert_plugin.data.batches import Batch, Mask
from mert_plugin.launch.plan import Request, configure
from mert_plugin.models.pretrainer import Pretrainer


class PlainBlock(nn.Module):
    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        first, second = nn.Conv2d(inputs, channels, 3, 2, 1), nn.Conv2d(channels, channels, 3, 1, 1)
        self.path = nn.Sequential(first, nn.BatchNorm2d(channels), nn.ReLU(), second, nn.BatchNorm2d(channels))
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, channels, 3, 2, 1), nn.BatchNorm2d(channels))

    def forward(self, image: Tensor) -> Tensor:
        return F.relu(self.path(image) + self.shortcut(image))


class Published(nn.Module):
    def __init__(self, options: ModelOptions, logits: int) -> None:
        super().__init__()
        channels, width = options.subsampler_channels, options.encoder_embed_dim
        self.blocks = nn.Sequential(PlainBlock(1, channels), PlainBlock(channels, channels))
        self.projection, self.head = nn.Linear(channels * options.mel_bins // 4, width), nn.Linear(width, logits)
        config = Wav2Vec2ConformerConfig(
            hidden_size=width,
            num_hidden_layers=options.encoder_layers,
            num_attention_heads=options.encoder_attention_heads,
            intermediate_size=options.encoder_ffn_embed_dim,
            hidden_act="swish",
            position_embeddings_type="rotary",
            layerdrop=0.0,
            attn_implementation="sdpa",
        )
        self.encoder = Wav2Vec2ConformerEncoder(config)

    def forward(self, mel: Tensor) -> Tensor:
        frames = self.projection(self.blocks(mel.mT[:, None]).permute(0, 3, 1, 2).flatten(2))
        return self.head(self.encoder(frames)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="of MuQ_330M")
    parser.add_argument("--clips", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=30, help="of each clip")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    run = configure(Request("MuQ_330M", overrides=arguments.overrides))[1]
    codes = run.model.rq_codebook_size
    ours = Pretrainer(run.model, run.task, {}).to(DEVICE)
    theirs, head = Published(run.model, codes * len(ours.label_sets)).to(DEVICE), ours.loss_heads["labels"]
    audio = 0.1 * torch.randn(arguments.clips, arguments.seconds * run.task.sample_rate)
    frames = [ours.framing.frames(audio.shape[1])] * arguments.clips
    is_masked = ours.corruption.padded_mask(np.random.default_rng(0), frames, frames[0], 0)
    batch = Batch.of(audio, mask=Mask.of_each(is_masked, frames)).to(DEVICE)

    def our_loss(dtype: torch.dtype) -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return ours.terms(batch).heads["labels"].masked.loss.mean() / is_masked.sum()

    def their_loss() -> Tensor:
        masked = batch.mask.is_masked
        logits = theirs(ours.feature_extractor.mel(ours.masked_audio(batch.source, masked)))[masked]
        return F.cross_entropy(logits.view(-1, codes), head.teachers["muq"](batch.source)[:, masked].T.flatten())

    optimizers = {model: torch.optim.AdamW(model.parameters(), 1e-5, fused=True) for model in (ours, theirs)}

    def update(model: nn.Module, loss: Callable[[], Tensor]) -> None:
        loss().backward()
        optimizers[model].step()
        optimizers[model].zero_grad()

    updates = {
        "as published, fp32": functools.partial(update, theirs, their_loss),
        "ours, fp32": functools.partial(update, ours, functools.partial(our_loss, torch.float32)),
        "ours, bf16": functools.partial(update, ours, functools.partial(our_loss, torch.bfloat16)),
    }
    print(machine())
    peer, *own = in_turn(
        {name: functools.partial(seconds, work) for name, work in updates.items()}, arguments.rounds
    ).values()
    print(f"{peer / own[0]:.2f} × as fast in fp32, and {peer / own[1]:.2f} × in bf16")


if __name__ == "__main__":
    main()
