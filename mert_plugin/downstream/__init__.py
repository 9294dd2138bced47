"""Using a trained model: load, export, embed."""
