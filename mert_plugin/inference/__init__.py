"""Using a trained model: embed, tokenize, search, predict and export."""
