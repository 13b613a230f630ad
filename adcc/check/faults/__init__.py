"""Faults that would spoil a comparison of gradients: races, order, reentrancy, NaNs, and a GPU that differs."""
