"""`adcc compile`: a file's kernels and their adjoints as an object for C programs, which needs no Python."""
