"""Objectives for songs: their rhythm, their key, and what two crops of one track share."""
