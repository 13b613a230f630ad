"""Offloaded IR to target code. Internal."""
