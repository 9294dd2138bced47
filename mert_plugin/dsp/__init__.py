"""Audio and music: decoding, spectra, augmentation, fingerprints, beats and chords."""
