"""Manifests, labels, audio and batches."""
