"""The backbone with its pretraining heads: from a batch to the terms of the loss."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mert_plugin.config.options import SPECIAL_SYMBOLS, ModelOptions, is_random_projection
from mert_plugin.dsp.cqt import ConstantQ
from mert_plugin.dsp.draws import Drawer, Draws
from mert_plugin.dsp.mixup import add_excerpts
from mert_plugin.dsp.random_projection import RandomProjectionLabels
from mert_plugin.models.backbone import Backbone
from mert_plugin.models.precision import full_precision

SPECIAL_ROWS = len(SPECIAL_SYMBOLS)


class UpdateChoices(NamedTuple):
    """What all micro-batches and ranks of one update share."""

    dropped_layers: tuple[int, ...] = ()
    label_sets: tuple[int, ...] | None = None  # None: all


class Scores(NamedTuple):
    """For each scored label set: the summed cross-entropy [sets], and predicted and true rows [sets, frames]."""

    loss: Tensor
    predicted: Tensor
    target: Tensor


class Terms(NamedTuple):
    label_sets: tuple[int, ...]
    masked: Scores | None
    unmasked: Scores | None
    feature_penalty: Tensor
    cqt_error: Tensor | None
    # For validation only:
    output: Tensor | None = None  # [batch, frames, width]
    cqt_pair: Tensor | None = None  # true and predicted CQT of the first clip, [2, frames, bins]


class CqtHead(nn.Module):
    def __init__(self, options: ModelOptions, rate_hz: int) -> None:
        super().__init__()
        self.log = options.audio_cqt_log
        self.spec_layer = ConstantQ(options.audio_cqt_bins, rate_hz, options.hop_samples)
        self.fc = nn.Linear(options.encoder_embed_dim, options.audio_cqt_bins)

    def target(self, waveform: Tensor) -> Tensor:
        magnitude = self.spec_layer(waveform)
        return torch.log1p(10 * magnitude) if self.log else magnitude


class Pretrainer(Backbone):
    def __init__(self, options: ModelOptions, rate_hz: int, label_rows: Mapping[str, int]) -> None:
        """`label_rows`: the name of each label set, and its number of embedding rows."""
        super().__init__(options, rate_hz)
        self.label_names, self.label_rows = list(label_rows), list(label_rows.values())
        self.drawer = Drawer.of(options, rate_hz)
        width, sets = options.encoder_embed_dim, len(label_rows)
        self.final_dim = options.final_dim or width
        self.label_embs_concat = nn.Parameter(torch.rand(sum(self.label_rows), self.final_dim))
        self.separate_projections = options.untie_final_proj and options.random_codebook > 0
        if self.separate_projections:
            self.final_projs = nn.ModuleList(nn.Linear(width, self.final_dim) for _ in range(sets))
        else:
            self.final_proj = nn.Linear(width, self.final_dim * (sets if options.untie_final_proj else 1))
        self.encoder_cqt_model = CqtHead(options, rate_hz) if options.audio_cqt_loss_m else None
        numbers = [int(name.removeprefix("rq_")) for name in label_rows if is_random_projection(name)]
        self.random_labels = (
            RandomProjectionLabels(numbers, options.rq_codebook_size, rate_hz, options.hop_samples) if numbers else None
        )
        self.feature_extractor.requires_grad_(options.feature_grad_mult > 0)

    def choose(self, rng: np.random.Generator) -> UpdateChoices:
        options = self.options
        dropped = np.flatnonzero(rng.random(options.encoder_layers) < options.encoder_layerdrop)
        if options.random_codebook <= 0:
            return UpdateChoices(tuple(dropped.tolist()))
        sets = rng.choice(len(self.label_rows), options.random_codebook, replace=False)
        return UpdateChoices(tuple(dropped.tolist()), tuple(sorted(sets.tolist())))

    def forward(self, source: Tensor, labels: Tensor | None, draws: Draws, choices: UpdateChoices) -> Terms:
        """`source`: [batch, samples]. `labels`: embedding rows of the label sets from files, [sets, batch, labels]."""
        options = self.options
        frames = self.drawer.frames(source.shape[1], None if labels is None else labels.shape[-1])
        heard = source
        if self.training and len(draws.excerpts):
            heard = add_excerpts(
                source, draws.excerpts, self.drawer.excerpt_lengths[1], options.inbatch_noise_augment_volume
            )
        features = self.front_end(heard)[:, :frames]
        if features.requires_grad and options.feature_grad_mult != 1:
            features.register_hook(lambda grad: grad * options.feature_grad_mult)
        # Log-mel features have no weights behind them for a penalty to act on.
        penalty = features.square().mean() if options.audio_extract_type == "w2v_conv" else features.new_zeros(())

        x = self.project(features)
        is_masked = x.new_zeros(len(x) * frames, dtype=torch.bool).index_fill_(0, draws.masked, True)
        x = self.encoder(torch.where(is_masked.view(-1, frames, 1), self.mask_emb, x), choices.dropped_layers)

        sets = choices.label_sets or tuple(range(len(self.label_rows)))
        with full_precision(x):
            rows, targets = x.flatten(0, 1), self._targets(source, labels, frames, sets)
            hidden = rows.index_select(0, draws.masked)
            masked = None if options.skip_masked else self._score(hidden, targets[:, draws.masked], sets)
            unmasked = None
            if not options.skip_nomask:
                unmasked = self._score(rows.index_select(0, draws.unmasked), targets[:, draws.unmasked], sets)
            cqt_error = cqt_pair = None
            if (head := self.encoder_cqt_model) is not None:
                cqt = head.target(source)[:, :frames]
                cqt_error = F.mse_loss(head.fc(hidden), cqt.flatten(0, 1)[draws.masked])
                cqt_pair = None if self.training else torch.stack([cqt[0], head.fc(x[0])])
        return Terms(sets, masked, unmasked, penalty, cqt_error, None if self.training else x, cqt_pair)

    def _targets(self, source: Tensor, labels: Tensor | None, frames: int, sets: Sequence[int]) -> Tensor:
        """[sets, batch × frames]."""
        from_files: Iterator[Tensor] = iter(())
        computed: Iterator[Tensor] = iter(())
        if labels is not None:
            positions = torch.arange(frames, device=source.device) * self.drawer.labels_per_frame
            from_files = iter(labels[:, :, positions.long()].long())
        if self.random_labels is not None:
            computed = iter(self.random_labels(source)[:, :, :frames] + SPECIAL_ROWS)
        every = [next(computed if is_random_projection(name) else from_files) for name in self.label_names]
        return torch.stack([every[index] for index in sets]).flatten(1)

    def _score(self, hidden: Tensor, target: Tensor, sets: Sequence[int]) -> Scores:
        """Cosine logits of `hidden` [frames, width] for all `sets` in one batched product."""
        if self.separate_projections:
            projected = torch.stack([self.final_projs[index](hidden) for index in sets])
        else:
            projected = self.final_proj(hidden).unflatten(1, (-1, self.final_dim)).transpose(0, 1)
            projected = projected.expand(len(sets), -1, -1)  # a tied projection serves every set
        queries = F.normalize(projected, dim=-1, eps=1e-8) / self.options.logit_temp
        every = F.normalize(self.label_embs_concat, dim=-1, eps=1e-8).split(self.label_rows)
        tables = [every[index] for index in sets]
        most = max(len(table) for table in tables)
        if all(len(table) == most for table in tables):
            logits = queries @ torch.stack(tables).mT
        else:  # pad the smaller sets with rows that can never win
            bias = torch.stack([F.pad(t.new_zeros(len(t)), (0, most - len(t)), value=-torch.inf) for t in tables])
            padded = torch.stack([F.pad(table, (0, 0, 0, most - len(table))) for table in tables])
            logits = torch.baddbmm(bias[:, None], queries, padded.mT)
        loss = F.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none").view_as(target).sum(dim=1)
        return Scores(loss, logits.detach().max(dim=-1).indices, target)
