"""The names of the 24 keys."""

NOTES = ("C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
KEYS = [f"{note} {mode}" for mode in ("major", "minor") for note in NOTES]


def transposed_key(key: str, semitones: int) -> str:
    note, mode = key.split()
    return f"{NOTES[(NOTES.index(note) + semitones) % 12]} {mode}"
