"""`ti.GUI` and `ti.ui` without a display. A frame is a list of what to draw until a script asks for its pixels."""
