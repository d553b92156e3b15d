"""Delimited text files: their dialect, their parsed table, and the layout of its data."""
