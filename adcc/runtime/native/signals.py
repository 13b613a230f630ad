"""Lets Ctrl-C stop native code.

A native handler sets `adcc_interrupted` and passes the signal on. Kernels see the flag and return, and Python then
runs the handler here, which clears the flag and raises KeyboardInterrupt. So the flag never outlives its Ctrl-C.
"""

import ctypes
import signal
import threading
import traceback
from time import monotonic
from types import FrameType

from adcc.runtime.native.library import report, support

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(("PyOS_setsig", ctypes.pythonapi))

NANOSECONDS_BETWEEN_LOOKS = 20_000
_next_look = 0.0


def watch_interrupts() -> None:
    """Install the handlers, unless the program has its own. Call again after anything that may have reset SIGINT."""
    if threading.current_thread() is not threading.main_thread():
        return
    library = support()
    ours, current = library.address("adcc_on_interrupt"), _get_handler(signal.SIGINT)
    if current in (ours, signal.SIG_DFL, signal.SIG_IGN):
        return
    if signal.getsignal(signal.SIGINT) in (signal.default_int_handler, _on_interrupt):
        ctypes.c_size_t.from_address(library.address("adcc_next_handler")).value = current
        signal.signal(signal.SIGINT, _on_interrupt)
        _set_handler(signal.SIGINT, ours)


def keep_watching_interrupts() -> None:
    """For a launch that may take long. Any call of `signal.signal` drops the native handler, and Jupyter makes one
    around every cell. Looking takes a system call, which launches in quick succession share.
    """
    global _next_look
    if monotonic() >= _next_look:
        watch_interrupts()
        _next_look = monotonic() + 1e-9 * NANOSECONDS_BETWEEN_LOOKS


def acknowledge_interrupt() -> None:
    """Let kernels run again."""
    _flag("adcc_interrupted").value = 0


def _on_interrupt(number: int, frame: FrameType | None) -> None:
    if frame is not None and any(outer.f_code is report.__code__ for outer, _ in traceback.walk_stack(frame)):
        # An exception cannot cross the kernel that called us, so adcc_report raises the signal again on its way out.
        _flag("adcc_interrupt_deferred").value = 1
        return
    acknowledge_interrupt()
    raise KeyboardInterrupt


def _flag(name: str) -> ctypes.c_int32:
    return ctypes.c_int32.from_address(support().address(name))
