"""Optimisers, and a schedule."""
