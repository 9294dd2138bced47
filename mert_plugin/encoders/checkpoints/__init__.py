"""Stored weights: checkpoint files, Hugging Face folders, and their migrations."""
