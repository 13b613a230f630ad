"""`kernel.grad()` called by hand: finds the launch that a call belongs to, and the values which that launch saw."""
