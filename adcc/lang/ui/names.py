"""The members of `ti.ui`."""

from adcc.lang.ui.camera import Camera, ProjectionMode
from adcc.lang.ui.colours import hex_to_rgb, rgb_to_hex
from adcc.lang.ui.events import Keys
from adcc.lang.ui.gui import GUI
from adcc.lang.ui.scene import Scene
from adcc.lang.ui.window import Canvas, Gui, Window

SHIFT, CTRL, ALT, ESCAPE, RETURN, TAB = Keys.SHIFT, Keys.CTRL, Keys.ALT, Keys.ESCAPE, Keys.RETURN, Keys.TAB
BACKSPACE, SPACE, CAPSLOCK, LMB, MMB, RMB = Keys.BACKSPACE, Keys.SPACE, Keys.CAPSLOCK, Keys.LMB, Keys.MMB, Keys.RMB
UP, DOWN, LEFT, RIGHT, PRESS, RELEASE = Keys.UP, Keys.DOWN, Keys.LEFT, Keys.RIGHT, Keys.PRESS, Keys.RELEASE
WHEEL, MOVE, MOTION, EXIT = Keys.WHEEL, Keys.MOVE, Keys.MOTION, Keys.EXIT
make_camera = Camera


def check_ggui_availability() -> None:
    """It always is available."""


__all__ = [
    "GUI", "Camera", "Canvas", "Gui", "ProjectionMode", "Scene", "Window", "check_ggui_availability", "hex_to_rgb",
    "make_camera", "rgb_to_hex",
]  # fmt: skip
__all__ += [name for name in vars(Keys) if name.isupper()]
