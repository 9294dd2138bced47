"""Search a folder of embeddings for similar tracks and for copies."""
