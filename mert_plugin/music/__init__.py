"""Keys, chords, beats and segments: how they transpose, and how they follow from scores for each frame."""
