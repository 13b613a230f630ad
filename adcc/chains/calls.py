"""Where a call of `kernel.grad` arrives."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from typing import Any
from weakref import WeakKeyDictionary

from adcc.chains.chain import Chain, Plan
from adcc.chains.cuts import cut_gradients
from adcc.chains.history import History
from adcc.chains.recovery import REMEDY, swapped_in
from adcc.chains.scopes import Scope
from adcc.compiler.boxes import view_of
from adcc.ir.diagnostics import KernelError
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.log import log
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.threads import this_thread
from adcc.runtime.watchers import watchers
from adcc.tape.context import Context, current

_history = History(log)
_chains: WeakKeyDictionary[threading.Thread, Chain] = WeakKeyDictionary()


def _release() -> None:
    for chain in list(_chains.values()):
        chain.past.release()


log.on_drop.append(_release)


@contextmanager
def this_chain() -> Iterator[Chain]:
    """This thread's, over the launches of all threads."""
    with log.lock:
        yield _current_chain()


def _current_chain() -> Chain:
    thread = threading.current_thread()
    chain = _chains.get(thread) or _chains.setdefault(thread, Chain(_history))
    log.note_reversal()
    _history.update()
    return chain


def reverse(program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
    """Adds to the gradients, and leaves the values as they are."""
    context, scope = current(), this_thread.scope
    if context is None and watchers:
        with watchers[-1].reversing(program, scalars, arrays):
            _reverse(program, scalars, arrays)
    elif context is not None and context.is_off_tape:
        context.launch_adjoint(program, scalars, arrays)
    elif context is not None and isinstance(scope, Scope):
        if scope.is_as_left(program, scalars, arrays):
            program.launch_adjoint(scalars, arrays)
        else:
            chain = scope.chain()
            _run_in(context, plan := chain.plan(program, scalars, arrays), arrays)
            chain.finish(plan, arrays)
    else:
        _reverse(program, scalars, arrays)


def _reverse(program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
    context = current()
    with log.lock:
        chain = _current_chain()
        plan = chain.plan(program, scalars, arrays)
        if context is None and plan.launch is not None:
            cut_gradients(chain.progress, plan.launch)
    if context is None and not plan.olds:
        plan.program.launch_adjoint(plan.inputs, arrays, from_start=plan.from_start)
    elif context is None:
        with swapped_in(plan.olds):
            plan.program.launch_adjoint(plan.inputs, arrays, from_start=plan.from_start)
    else:
        _run_in(context, plan, arrays)
    with log.lock:
        chain.finish(plan, arrays)


def _run_in(context: Context, plan: Plan, arrays: Sequence[Storage]) -> None:
    """Through the context, which may keep the values elsewhere."""
    context.has_recovered |= bool(plan.olds)
    olds = [old for old in plan.olds if plan.program.backend.hides_values or not old.is_current()]
    if olds and (context.duals or plan.from_start != bool(plan.program.accesses.overwritten(plan.inputs))):
        message = f"`{plan.program.kernel.name}.grad()` needs values of `{olds[0].storage.name}` that were overwritten"
        raise error("overwritten-value", f"{message}, and they cannot be recovered here", REMEDY, KernelError)
    copy_of = methodcaller("copy") if context.takes_device_arrays else memory.to_host
    with ExitStack() as undo:
        for old in olds:
            now = copy_of(old.storage.values)
            values = now.copy()
            view_of(values, old.box)[...] = copy_of(old.values)
            undo.callback(context.host_write, old.storage, 0, None, now)
            context.host_write(old.storage, 0, None, values)
        plan.program.launch_adjoint(plan.inputs, arrays)
