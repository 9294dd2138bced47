"""The same music as an unpacked and as a packed corpus, written without `mert prepare`."""

import io

import numpy as np
import soundfile

from mert_plugin.config.run import shard_names
from mert_plugin.core.stores import store_at
from mert_plugin.data.generations import Generation, PackedLabels, publish, store_file
from mert_plugin.data.packs import TRACK, PackedSegment, PackWriter, write_index, write_labels
from mert_plugin.dsp.synthesis import synthesise

CODES = {"a": 12, "b": 7}
TEACHER = PackedLabels("random", list(CODES), 320)
_TRACKS_IN_PACK = 3


def encoded(pcm, codec="flac", **options):
    soundfile.write(content := io.BytesIO(), pcm, 24000, "PCM_16", format=codec, **options)
    return content.getvalue()


def write_twins(folder, tracks=7, segment_samples=48_000, codecs=("flac", "wav"), seed=0):
    """Returns the folders `plain` and `packed`. Both have the label sets `a` and `b`, and two shards."""
    plain, packed, rng = folder / "plain", folder / "packed", np.random.default_rng(seed)
    store, music = store_at(packed), synthesise(rng, 8)
    rows, index, packs = {"train": [], "valid": []}, {"train": [], "valid": []}, []
    for first in range(0, tracks, _TRACKS_IN_PACK):
        writer, lengths, codes = PackWriter(store, packed / ".scratch"), [], []
        for track in range(first, min(tracks, first + _TRACKS_IN_PACK)):
            split, codec, segments = "valid" if track == 2 else "train", codecs[track % len(codecs)], []
            last = (segment_samples, 8001, 3000, segment_samples // 2 + 7)[track % 4]
            for number, samples in enumerate([segment_samples] * (track % 3 + 1) + [last]):
                audio = np.resize(np.roll(music, rng.integers(len(music))), samples) * rng.uniform(0.3, 0.9)
                pcm = (audio * 32767 + rng.normal(size=samples) * 20).astype(np.int16)
                name = f"{track % 256:02x}/track-{track:012x}/{number:05d}.{codec}"
                segments.append(PackedSegment(name, encoded(pcm, codec), samples))
                (plain / "audio" / name).parent.mkdir(parents=True, exist_ok=True)
                (plain / "audio" / name).write_bytes(segments[-1].content)
                codes.append(np.stack([rng.integers(size, size=TEACHER.count(samples)) for size in CODES.values()]))
                lengths.append(samples)
                rows[split].append((name, samples, codes[-1]))
            index[split].append((len(packs), *writer.add_track(segments), rng.integers(1, 2**62)))
        packs.append(writer.finish())
        write_labels(store, packs[-1], TEACHER, lengths, codes)

    for split, clips in (rows | {name: rows["train"][k::2] for k, name in enumerate(shard_names("train", 2))}).items():
        (plain / f"{split}.tsv").write_text("audio\n" + "".join(f"{name}\t{samples}\n" for name, samples, _ in clips))
        for column, label in enumerate(CODES):
            (plain / f"{split}.{label}").write_text("".join(" ".join(map(str, c[column])) + "\n" for *_, c in clips))
    files = {}
    for label, size in CODES.items():  # in reverse, so that a code is not its embedding row
        (plain / f"dict.{label}.txt").write_text("".join(f"{code} 1\n" for code in reversed(range(size))))
        files[f"dict.{label}.txt"] = store_file(store, plain / f"dict.{label}.txt")
    splits = {split: write_index(store, np.array(tracks, TRACK)) for split, tracks in index.items()}
    assert publish(store, Generation(0, 24000, packs, splits, 2, {"random": TEACHER}, files))
    return plain, packed
