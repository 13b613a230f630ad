"""Gradient verification. Internal."""
