"""Atomic file writes, hashes, validation, progress bars and command formatting."""
