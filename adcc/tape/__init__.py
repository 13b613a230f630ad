"""Records launches and runs their adjoints in reverse, restoring what was overwritten on the way."""

from adcc.tape.recorder import Tape

__all__ = ["Tape"]
