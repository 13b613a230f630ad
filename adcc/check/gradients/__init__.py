"""Compares the gradient with finite differences, and finds the step at which it goes wrong. Start at `compare.py`."""
