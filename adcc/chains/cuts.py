"""The adjoint of a write by the host: the old value has no part in what came later, so its gradient is zero."""

import numpy as np

from adcc.chains.history import HostWrite, Launch
from adcc.chains.matching import Progress
from adcc.compiler.boxes import view_of
from adcc.ir.diagnostics import KernelError
from adcc.ir.nodes import GRAD
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.log import Track

_KEPT, _CUT, _IN_DOUBT = range(3)  # what becomes of an element's gradient


def cut_gradients(progress: Progress, launch: Launch) -> None:
    """Call it before the launch's adjoint. As on a tape, an element keeps its gradient until a launch has used it.

    Gradients that the program sets are its own business, and so are updates: writes of just what the host has read.
    """
    history, cuts, program = progress.history, progress.cuts, launch.program
    if launch.position < progress.cursor and progress.run_of(launch.position) == progress.run_of(progress.cursor):
        for write in history.host_writes(launch.position, progress.cursor):
            _note(progress, write)
        for event in history.between(launch.position, progress.cursor):
            if isinstance(event, Launch) and event.source.origin.clears:
                _clear(progress, event)
    else:
        cuts.clear()
    for track, mask in cuts.items():
        for index in track.gradient_writes if max(track.seeded, track.wiped) >= progress.last_call else ():
            mask[... if index is None else index] = _KEPT
    if not cuts or program is None:
        return
    accesses = program.accesses
    for boxes in (accesses.certain_uses, accesses.reads):
        for buffer, box in boxes(launch.inputs).items():
            used = launch.memory(buffer)
            if isinstance(used, Track) and used in cuts and (storage := used.storage()):
                hidden = view_of(cuts[used], box)
                # A table of controls, read at an index that comes from data, keeps the gradients of its entries.
                if (boxes is accesses.certain_uses or used in history.computed) and hidden.any():
                    gradient = view_of(storage.channel(GRAD), box)
                    found = memory.to_host(gradient)
                    if found[hidden == _IN_DOUBT].any():
                        raise _in_doubt(storage.name)
                    gradient[...] = np.where(hidden, 0, found)
                hidden[...] = _KEPT


def _note(progress: Progress, write: HostWrite) -> None:
    storage, is_whole = write.track.storage(), write.index is None
    is_update = write.follows_copy and not isinstance(write.value, int | float) if is_whole else write.follows_read
    if storage is not None and write.track in progress.carried and not is_update:
        if write.track not in progress.cuts:
            progress.cuts[write.track] = np.zeros(storage.values.shape, np.int8)
        fate = _IN_DOUBT if write.follows_copy and not is_whole else _CUT
        progress.cuts[write.track][... if is_whole else write.index] = fate


def _clear(progress: Progress, launch: Launch) -> None:
    """For `deactivate_all` and the like, which are launches, but write constants as Python does."""
    for track in launch.source.written:
        storage = track.storage()
        if storage is None or storage.channels[GRAD] is None or not memory.in_use(storage.channel(GRAD)).any():
            continue
        if launch.source.origin.clears != "all" or max(track.seeded, track.wiped) >= progress.last_call:
            message = f"the chain cannot take the gradient of `{storage.name}` back past `{launch.source.name}`"
            raise error("cut-gradient", message, "use `ti.ad.Tape`", KernelError)
        memory.zero(storage.channel(GRAD))


def _in_doubt(name: str) -> Exception:
    message = (
        f"between two launches, Python copied `{name}` and then wrote an element of it, "
        "so the chain cannot tell whether the new value depends on the old"
    )
    remedy = f"use `ti.ad.Tape`, or set that element of `{name}.grad` before this call; to add to it, write `+=`"
    return error("cut-gradient", message, remedy, KernelError)
