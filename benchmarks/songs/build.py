"""Build the song suite in OUT, and lay out pretraining music that shares no piece with it in OUT/music."""

import argparse
import shutil
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from benchmarks.songs import recorded, rendered
from benchmarks.songs.clips import write_table
from benchmarks.songs.midi import read_score
from benchmarks.songs.packages import LEAST_MUSIC_BYTES, PRETRAINING, download, unpack
from mert_plugin.core.errors import UserError

# For each package, the pieces of each composer. Where a package names no composer, an album or a series stands in.
COMPOSERS = {
    "hyperrogue-music": {"parrotte": ["hr3-*"]},
    "nexuiz-music": {
        "blkrbt": ["brokenlight", "desert3", "ninesix", "sixtyfour_", "stairs"],
        "elysis": [
            "brainsukker",
            "breakdown-*",
            "calling-*",
            "chaos-*",
            "infight",
            "neuronal-*",
            "subcities",
            "thru-*",
        ],
    },
    "planetblupi-music-ogg": {"blupi": ["music*"]},
    "ufoai-music": {
        "crystan": ["Crystan-*"],
        "david": ["David*"],
        "marine": ["Marine*"],
        "psymong": ["Psymong*"],
        "vanethian": ["van_*"],
    },
    "warzone2100-music": {
        "aftermath": ["track1[7-9]", "track2[0-7]", "*_enhanced"],
        "legacy": ["track[4-9]", "track1[0-6]"],
    },
}
ROCK = ("fretsonfire-songs-muldjord", "fretsonfire-songs-sectoid")
MIDI, SOUNDFONT = "openttd-openmsx", "fluid-soundfont-gm"
TASKS = {
    "composer": {"table": "composer.csv", "target": "composer", "kind": "class"},
    "rock_beats": {"table": "rock_beats.csv", "target": "beats", "kind": "beats"},
    "midi_beats": {"table": "midi_beats.csv", "target": "beats", "kind": "beats"},
    "key": {"table": "midi.csv", "target": "key", "kind": "key"},
    "instruments": {"table": "midi.csv", "target": "instruments", "kind": "tags"},
}


def _pieces(downloads: Path, scratch: Path) -> dict[str, list[Path]]:
    pieces = {}
    for package, composers in COMPOSERS.items():
        paths = unpack(download(package, downloads), "*.o[gp][gu]*", scratch / package)
        for composer, patterns in composers.items():
            pieces[composer] = [path for path in paths if any(fnmatchcase(path.stem, each) for each in patterns)]
    return pieces


def build_suite(suite: Path, downloads: Path, seed: int) -> None:
    if not shutil.which("fluidsynth"):
        raise UserError("FluidSynth is missing. Install it with `apt-get install fluidsynth`.")
    with tempfile.TemporaryDirectory(dir=suite) as name:
        scratch = Path(name)
        for package in ROCK:
            unpack(download(package, downloads), "*/songs/*", scratch / "rock", parts=2)
        songs = sorted(file.parent for file in scratch.glob("rock/*/notes.mid"))
        tables = {"rock_beats": recorded.rock_beat_rows(songs, suite, seed)}
        scores = {path.stem: read_score(path) for path in unpack(download(MIDI, downloads), "*.mid", scratch)}
        (soundfont,) = unpack(download(SOUNDFONT, downloads), "*_GM.sf2", scratch)
        tables["midi"] = rendered.key_and_instrument_rows(scores, soundfont, suite, seed)
        tables["midi_beats"] = rendered.beat_rows(scores, soundfont, suite, seed)
        tables["composer"], tables["copies"] = recorded.composer_and_copy_rows(_pieces(downloads, scratch), suite, seed)
    for name, rows in tables.items():
        write_table(suite / f"{name}.csv", rows)
        print(f"{name}.csv: {len(rows)} clips of {len({row['group'] for row in rows})} pieces.")
    sources = "".join(f"- `{download(name, downloads).name}`\n" for name in (*COMPOSERS, *ROCK, MIDI, SOUNDFONT))
    readme = Path(__file__).with_name("suite_readme.md").read_text(encoding="utf-8")
    (suite / "README.md").write_text(f"{readme}\n{sources}\nThe seed was {seed}.\n", encoding="utf-8")
    (suite / "suite.yaml").write_text(yaml.safe_dump({"tasks": TASKS}, sort_keys=False))


def lay_out_music(music: Path, downloads: Path) -> None:
    for package, pattern in PRETRAINING.items():
        paths = unpack(download(package, downloads), pattern, music / package, least_bytes=LEAST_MUSIC_BYTES)
        print(f"{package}: {len(paths)} tracks.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder")
    parser.add_argument("--only", choices=("suite", "music"), help="build only this part")
    parser.add_argument("--downloads", type=Path, metavar="DIR", help="for the packages (default: OUT/downloads)")
    parser.add_argument("--seed", type=int, default=0, help="for excerpts and instruments (default: 0)")
    arguments = parser.parse_args()
    out, downloads = arguments.out.absolute(), (arguments.downloads or arguments.out / "downloads").absolute()
    own = out / ".song-suite"  # marks a folder whose files a later build may replace
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not own.exists()):
        raise UserError(f"{out} holds other files. Choose a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    own.touch()
    if arguments.only != "music":
        (out / "suite.yaml").unlink(missing_ok=True)  # it is written last, so an unfinished suite has none
        build_suite(out, downloads, arguments.seed)
    if arguments.only != "suite":
        lay_out_music(out / "music", downloads)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
