"""Atomic writes, locks, caches, logging, memory limits and the versioned file formats."""
