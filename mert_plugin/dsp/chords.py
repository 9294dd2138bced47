"""Chord labels, in Harte's syntax (`Bb:min7/b3`) or as on a lead sheet (`Bbm7/Db`). mir_eval says what they mean."""

import re
from collections.abc import Collection, Iterable

from mir_eval import chord as harte

from mert_plugin.dsp.music import NOTES

NO_CHORD, UNKNOWN = harte.NO_CHORD, harte.X_CHORD

Sound = tuple[tuple[int, ...], int]  # the notes and the bass, in semitones above the root

_DEGREES = ("1", "b2", "2", "b3", "3", "4", "b5", "5", "b6", "6", "b7", "7")
_ALTERATION = r"add[#b]?[0-9]+|sus[24]?|[#b](?:5|9|11|13)"
_LEAD_SHEET = re.compile(rf"([A-G][#b]?)([^/:]*?)((?:[(,]?(?:{_ALTERATION})\)?)*)(?:/([A-G][#b]?))?")
_SYMBOLS = {"♯": "#", "♭": "b", "Δ7": "maj7", "Δ": "maj7", "6/9": "6add9"}
_SUFFIXES = {
    **{"": "maj", "M": "maj", "M7": "maj7", "M9": "maj9", "6": "maj6", "+": "aug", "°": "dim", "°7": "dim7"},
    **{f"{minor}{number}": f"min{number}" for minor in "m-" for number in ("", 6, 7, 9, 11, 13)},
    **{"mM7": "minmaj7", "mmaj7": "minmaj7", "ø": "hdim7", "ø7": "hdim7", "+7": "aug(b7)", "aug7": "aug(b7)"},
}
_NAMED = {"min7(*5,b5)": "hdim7", "maj(*3,4)": "sus4", "maj(*3,2)": "sus2", "7(*3,4)": "sus4(b7)"}


def _degrees(alteration: str) -> str:
    """Turn an alteration on a lead sheet into Harte's degrees, of which those with `*` are left out."""
    if alteration.startswith("sus"):
        return f"*3,{alteration[3:] or 4}"
    return f"*5,{alteration}" if alteration[1:] == "5" else alteration.removeprefix("add")


def _bass(root: str, note: str) -> str:
    """Write a bass note as Harte does, by its degree."""
    interval = (harte.pitch_class_to_semitone(note) - harte.pitch_class_to_semitone(root)) % 12
    return f"/{_DEGREES[interval]}" * bool(interval)


def _in_harte_syntax(label: str) -> str:
    if label.replace(".", "").upper() == "NC":
        return NO_CHORD
    for symbol, plain in _SYMBOLS.items():
        label = label if ":" in label and symbol == "6/9" else label.replace(symbol, plain)
    if match := re.fullmatch(r"(([A-G][#b]*):[^/]+)/([A-G][#b]*)", label):  # as in Schubert Winterreise
        return match[1] + _bass(match[2], match[3])
    if not (match := _LEAD_SHEET.fullmatch(label)):
        return label
    root, suffix, alterations, bass = match.groups()
    degrees = ",".join(map(_degrees, re.findall(_ALTERATION, alterations)))
    quality = _SUFFIXES.get(suffix, suffix) + f"({degrees})" * bool(degrees)
    return f"{root}:{_NAMED.get(quality, quality)}{_bass(root, bass or root)}"


def _parsed(label: str) -> tuple[int, Sound, str] | None:
    """Return a chord's root, its sound, and its label without the root. Return None for any other label."""
    try:
        root, notes, bass = harte.encode(label := _in_harte_syntax(label), reduce_extended_chords=True)
    except harte.InvalidChordException:
        return None
    rest = label.lstrip("ABCDEFG").lstrip("#b")
    return None if root < 0 else (root, (tuple(notes), bass), rest if rest.startswith(":") else f":maj{rest}")


def is_chord(label: str) -> bool:
    """Tell whether a label names a chord, or says that none is played."""
    return _in_harte_syntax(label) == NO_CHORD or _parsed(label) is not None


def are_chords(labels: Collection[str]) -> bool:
    """Tell whether most of these distinct labels are chords, and are not the names of sections such as A, B and B2."""
    chords = [label for label in labels if _parsed(label)]
    others = {label for label in labels if not is_chord(label)} - {UNKNOWN}
    letters = "".join(sorted({label[0] for label in chords}))
    are_sections = "ABCDEFG".startswith(letters) and all(re.fullmatch(r"[A-G][0-9]*", label) for label in chords)
    return len(chords) > len(others) and (NO_CHORD in labels or not are_sections)


def chord_names(labels: Iterable[str]) -> dict[str, str]:
    """Give labels that mean the same chord the same name, in Harte's syntax. Other labels stay as they are."""
    parsed = {label: _parsed(label) for label in labels}
    spellings: dict[Sound, str] = {}
    for _, sound, rest in sorted(filter(None, parsed.values()), key=lambda chord: (len(chord[2]), chord[2])):
        spellings.setdefault(sound, rest)
    silences = {label: NO_CHORD for label in parsed if _in_harte_syntax(label) == NO_CHORD}
    return {
        label: NOTES[chord[0]] + spellings[chord[1]] if chord else silences.get(label, label)
        for label, chord in parsed.items()
    }


def transposed_chord(name: str, semitones: int) -> str | None:
    """Transpose a name from `chord_names`. Return None if it is no chord, so that its meaning is lost."""
    if name == NO_CHORD or semitones % 12 == 0:
        return name
    chord = _parsed(name)
    return chord and NOTES[(chord[0] + semitones) % 12] + chord[2]
