"""A folder of embeddings: keeping it up to date with `mert embed`, and searching it with `mert similar`."""
