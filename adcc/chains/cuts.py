"""The adjoint of a write by the host: the old value has no part in what came later, so its gradient is zero."""

import numpy as np

from adcc.chains.history import HostWrite, Launch
from adcc.chains.matching import Progress
from adcc.compiler.boxes import view_of
from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.log import Track


def cut_gradients(progress: Progress, launch: Launch) -> None:
    """Call it before the launch's adjoint. As on a tape, an element keeps its gradient until a launch has used it.

    Gradients that the program sets are its own business, and so are writes that follow a read, as `x[i] += 1` does.
    """
    history, cuts, program = progress.history, progress.cuts, launch.program
    if launch.position < progress.cursor and progress.run_of(launch.position) == progress.run_of(progress.cursor):
        for write in history.host_writes(launch.position, progress.cursor):
            _note(progress, write)
    else:
        cuts.clear()
    for track, mask in cuts.items():
        for index in track.gradient_writes if max(track.seeded, track.wiped) >= progress.last_call else ():
            mask[... if index is None else index] = False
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
                    gradient[...] = np.where(hidden, 0, memory.to_host(gradient))
                hidden[...] = False


def _note(progress: Progress, write: HostWrite) -> None:
    storage = write.track.storage()
    if storage is not None and write.track in progress.carried and not write.follows_read:
        if write.track not in progress.cuts:
            progress.cuts[write.track] = np.zeros(storage.values.shape, bool)
        progress.cuts[write.track][... if write.index is None else write.index] = True
