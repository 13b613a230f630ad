"""Runs an ordered loop in parallel where a test at launch finds that it has no race."""
