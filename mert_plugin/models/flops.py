"""The arithmetic of a training step, for the log and the benchmarks."""

from collections.abc import Sequence

from mert_plugin.config.options import MEL_BINS
from mert_plugin.models.pretrainer import Pretrainer, UpdateChoices


class FlopCounter:
    """Counts matrix products and convolutions in their plain form; not targets, and not recomputation."""

    def __init__(self, model: Pretrainer) -> None:
        self.model, self.options = model, model.options
        self.conv_layers = self.options.conv_layers if self.options.audio_extract_type == "w2v_conv" else []

    def __call__(self, shape: Sequence[int], masked_frames: int, choices: UpdateChoices) -> float:
        """`shape` is the waveform's: [clips, samples]."""
        clips, samples = shape
        model, options = self.model, self.options
        width, frames = options.encoder_embed_dim, model.drawer.frames(samples)
        front, channels = 0, 1 if self.conv_layers else MEL_BINS
        for outputs, kernel, stride in self.conv_layers:
            samples = (samples - kernel) // stride + 1
            front += samples * kernel * channels * outputs
            channels = outputs
        layer = width * (4 * width + 2 * options.encoder_ffn_embed_dim + 2 * frames)
        per_frame = channels * width + width * width // options.conv_pos_groups * options.conv_pos
        per_frame += layer * (options.encoder_layers - len(choices.dropped_layers))
        rows = [model.label_rows[index] for index in choices.label_sets or range(len(model.label_rows))]
        heads = model.final_dim * (width * (len(rows) if options.untie_final_proj else 1) + sum(rows))
        scored = (0 if options.skip_masked else masked_frames) + (
            0 if options.skip_nomask else clips * frames - masked_frames
        )
        cqt = masked_frames * width * options.audio_cqt_bins if options.audio_cqt_loss_m else 0
        # Two operations a product, and two products backward for each one forward.
        return 6.0 * (clips * (front + frames * per_frame) + scored * heads + cqt)
