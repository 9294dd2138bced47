"""How many copies of some tracks their fingerprints find, how many different pieces they join, and at what cost.

Each copy is 12 dB quieter, a mono MP3, and shorter by up to 10 s, which are cut from its two ends. Each
other version has a part of another track mixed into its last third, or in place of its last 30%.
"""

import argparse
import hashlib
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from mert_plugin.dsp.decoding import decode, windows
from mert_plugin.dsp.degradations import gain, mp3
from mert_plugin.dsp.fingerprints import Fingerprint, RecordingIndex, compare, fingerprint_of
from mert_plugin.dsp.synthesis import synthesise, write_music

RATE_HZ = 24000
EXCERPT_SECONDS = (30, 8, 3)


def changed(audio: np.ndarray, kbps: int, rng: np.random.Generator) -> np.ndarray:
    removed = int(rng.uniform(0, min(10 * RATE_HZ, len(audio) / 3)))
    start = int(rng.integers(removed + 1))
    return mp3(gain(audio[start : len(audio) - removed + start], RATE_HZ, -12), RATE_HZ, 1000 * kbps)


def excerpt(audio: np.ndarray, seconds: int, rng: np.random.Generator) -> np.ndarray:
    return audio[rng.integers(max(1, len(audio) - seconds * RATE_HZ)) :][: seconds * RATE_HZ]


def other_versions(audio: np.ndarray, other: np.ndarray) -> dict[str, np.ndarray]:
    """The added music is as loud as what it meets, or 6 dB quieter."""
    third, ending = 2 * len(audio) // 3, int(0.7 * len(audio))
    added = np.resize(other[len(other) // 3 :], len(audio))
    added = added * audio[third:].std() / max(1e-6, added[third:].std())
    return {
        "a solo": np.r_[audio[:third], audio[third:] + added[third:]],
        "a quiet solo": np.r_[audio[:third], audio[third:] + added[third:] / 2],
        "another ending": np.r_[audio[:ending], added[ending:]],
    }


def measure(paths: list[Path], seconds: int, kbps: int) -> None:
    rng, cpu_seconds, size = np.random.default_rng(0), Counter(), seconds * RATE_HZ
    tracks: list[Fingerprint] = []
    queries: dict[str, list[Fingerprint]] = {"copies": [], **{f"{n} s excerpts": [] for n in EXCERPT_SECONDS}}
    clips: list[tuple[Fingerprint, Fingerprint]] = []
    merged, related, previous = Counter(), Counter(), synthesise(rng, 30)
    for path in paths:
        start = time.process_time()
        audio = decode(path, RATE_HZ, lambda blocks: next(windows(blocks, size, size))[0])
        cpu_seconds["decoding"] += (decoded := time.process_time()) - start
        tracks.append(fingerprint_of(np.array_split(audio, len(audio) // 32768 + 1), RATE_HZ))
        cpu_seconds["fingerprints"] += time.process_time() - decoded
        copy, clip = changed(audio, kbps, rng), excerpt(audio, 3, rng)
        for own, part in zip(queries.values(), [copy, *(excerpt(copy, n, rng) for n in EXCERPT_SECONDS)]):
            own.append(fingerprint_of([part], RATE_HZ))
        clips.append((fingerprint_of([clip], RATE_HZ), fingerprint_of([mp3(clip, RATE_HZ, 1000 * kbps)], RATE_HZ)))
        for name, version in other_versions(audio, previous).items():
            match = compare(tracks[-1], fingerprint_of([version], RATE_HZ))
            merged[name], related[name] = merged[name] + bool(match and match.is_copy), related[name] + bool(match)
        previous = audio

    total = sum(track.seconds for track in tracks)
    print(f"{len(tracks)} tracks, {total / 3600:.2f} hours")
    print(", ".join(f"{name}: {1000 * spent / total:.2f} ms of CPU" for name, spent in cpu_seconds.items()), "a second")
    stored, keys = sum(len(track.to_bytes()) for track in tracks), sum(len(track.keys()) for track in tracks)
    print(f"{stored / total:.0f} bytes a second, {keys / len(tracks):.0f} keys a track")
    index, joined = RecordingIndex.in_memory(tracks), set()
    searches = [(name, index, own) for name, own in queries.items()]
    searches.append(
        ("MP3s of 3 s clips", RecordingIndex.in_memory([clip for clip, _ in clips]), [copy for _, copy in clips])
    )
    for name, searched, own in searches:
        found = [{position for position, _ in matches} for matches in searched.find(own)]
        missed = [paths[position].name for position, some in enumerate(found) if position not in some]
        print(f"{name} found: {len(own) - len(missed)} of {len(own)}", *(["(not", *missed[:5], ")"] if missed else []))
        joined |= {frozenset((one, other)) for one, some in enumerate(found) for other in some - {one}}
    copies = sum(bool(match and match.second_is_copy) for match in map(compare, tracks, queries["copies"]))
    print(f"copies that are left out as such: {copies} of {len(tracks)}")
    for name in merged:
        print(f"versions with {name}: {merged[name]} of {len(tracks)} taken for copies, {related[name]} in one split")
    names = [" = ".join(paths[position].name for position in pair) for pair in joined]
    same = sum(bool(match and match.is_copy) for match in (compare(*(tracks[n] for n in pair)) for pair in joined))
    print(f"different pieces joined: {len(joined)} pairs, of which {same} as copies", *names[:10], sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--music", type=Path, help="a folder of Ogg, FLAC or MP3 files, each a different piece")
    source.add_argument("--synthetic", type=int, metavar="TRACKS", help="use this many synthetic pieces")
    parser.add_argument("--seconds", type=int, default=600, help="use at most this much of each track")
    parser.add_argument("--kbps", type=int, default=64, help="the bit rate of the copies")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.synthetic:
            write_music(Path(temporary), arguments.synthetic, min(arguments.seconds, 30))
        files = sorted(
            p for p in (arguments.music or Path(temporary)).rglob("*") if p.suffix in (".ogg", ".flac", ".mp3")
        )
        distinct = {hashlib.sha256(path.read_bytes()).digest(): path for path in files}
        measure(list(distinct.values()), arguments.seconds, arguments.kbps)


if __name__ == "__main__":
    main()
