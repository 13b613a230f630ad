"""Reads back the text that `printer.py` writes. All mistakes in it are reported with their line and a remedy."""
