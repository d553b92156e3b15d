"""Readers of array files, text tables and in-memory data. `pinglab.data.sources` selects one."""
