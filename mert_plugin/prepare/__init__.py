"""From a folder of music to a labelled corpus."""
