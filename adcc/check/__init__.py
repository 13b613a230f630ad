"""Verifies gradients, and says what is wrong and where. `verify.py` shows the order of the checks."""
