"""`adcc compile --tape`: what a tape does to memory is traced, given a workspace, rolled into loops and emitted."""
