"""Loads kernel files and drives their kernels, for the commands. Internal."""
