"""Timing the real trainer on this machine."""
