"""What the check of one call of a `torch.autograd.Function` cannot see, of how the program used it."""

from contextlib import suppress

import numpy as np

from adcc.check.replay.history import History
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Check, Finding, finding
from adcc.check.watch.torch_calls import FunctionCall
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD

_ROUNDING = 1e-3


def excuse_stand_ins(check: Check, tensors: set[str]) -> None:
    """A step may take a tensor only to pass on the gradient of the state that it finds in fields."""
    for row in check.inputs:
        if row.name in tensors and row.result == "wrong" and row.numerical == 0:
            check.findings = [found for found in check.findings if found.kind != "wrong-gradient"]
            check.give_up(
                f"forward ignores `{row.name}` and reads fields instead, so no one call can be checked; "
                "load the fields from that tensor, or check the simulation under a `Tape`"
            )
            return


def changed_meanwhile(call: FunctionCall, history: History) -> Finding | None:
    """Compares the gradient that the program got with the one that the call gives when nothing comes between."""
    replayer = Replayer(Replica(history, wide=False))
    replayer.reset()
    replayer.forward_by_hand()
    replayer.backward_by_hand(seeds=call.seeds_given())
    for position, storage in call.inputs.items():
        right, got = storage.channel(GRAD), call.returned[position]
        with suppress(ValueError):  # PyTorch sums a gradient that was broadcast
            miss = abs((0 if got is None else got.numpy().reshape(right.shape)) - right)
            if miss.size and miss.max() > _ROUNDING * abs(right).max():
                index = np.unravel_index(miss.argmax(), miss.shape)
                was = 0 if got is None else got.numpy().reshape(right.shape)[index]
                element = history.element(storage, index, ".grad")
                message = (
                    f"{call.name} is right straight after its own forward call, but not as the program ran it: at call "
                    f"{call.number:,}, `{element}` was {was:.9g}, and should be {right[index]:.9g}"
                )
                remedy = (
                    "a later call overwrote what it reads: keep that in `ctx`, or run the forward kernels again first"
                )
                return finding(
                    "wrong-gradient", call.span, message, remedy, analytic=float(was), numerical=float(right[index])
                )
    return None


def is_narrow(history: History) -> bool:
    return any(storage.values.dtype in (np.float16, np.float32) for storage in history.storages)


def say_why(check: Check, place: Span | None, text: str, *, is_narrow: bool) -> None:
    said = f"`torch.autograd.gradcheck` fails at {place} ({text.splitlines()[0].partition(', i.e.')[0].rstrip(',. ')})"
    causes = [found for found in check.findings if found.level == "error" or found.kind == "nonsmooth"]
    if causes:
        check.notes.append(f"{said}; the `{causes[0].kind}` finding is why")
    elif check.status == "pass":
        if "undefined" in text.lower():
            why, remedy = "it also passes None as a seed", "treat a seed of None as zeros"
        elif "Jacobian" not in text:
            why, remedy = "it asks more of `backward` than that", "see the rest of its message"
        elif is_narrow:
            why = "f32 kernels or tensors round more than its step changes them"
            remedy = "use `default_fp=ti.f64` and double tensors, or pass it `eps=1e-3, atol=1e-2`"
        else:
            why, remedy = "its one step does not resolve the slope to its tolerance", "pass it another `eps`"
        check.findings.append(
            finding("ill-conditioned", place, f"{said}, though the gradient is right: {why}", remedy, level="warning")
        )
