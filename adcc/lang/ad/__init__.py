"""Automatic differentiation. `adcc/ad.py` has its public names."""
