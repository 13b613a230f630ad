"""The one sequence of all that adcc sends to a GPU. All of this is native: see `native/words.py`.

Work is written down as *orders*, and sent in batches. While a thread *holds* the queue its batches grow long; otherwise
each stage is one. A batch that comes a second time, word for word, becomes a CUDA graph, which a single call launches.
"""

from __future__ import annotations

from ctypes import Structure

from adcc.offload.cuda.tasks import BLOCK
from adcc.runtime.native import cpython as py
from adcc.runtime.native.words import Foreign, Word, call, inline, memcpy, native, record, stack

MOST_AXES = 16
MOVE_WORDS = 8 + 3 * MOST_AXES
COPY, ADD, DIGEST = range(3)  # what a move does

_FULL_ORDERS, _FULL_WORDS = 512, 48 << 10
ROOM = _FULL_WORDS + (8 << 10)  # words; CUDA allows a launch 32 KiB of arguments
_LEAST_IN_A_GRAPH = 8
MOST_KNOWN, KNOWN_WORDS = 512, 4  # a batch that has been seen: its hash, its length, a copy, and its graph
_MOST_BLOCKS_FOR_A_MOVE = 1 << 16

# An order is its length in words, and then one of these, or a function, its blocks, its threads and its arguments.
_CLEAR = 0  # address, bytes
_COPY = 1  # to, from, bytes
_NO_GRAPH = -1
_RELAXED_CAPTURE = 2

_acquire, _release = Foreign("pthread_mutex_lock", "i32"), Foreign("pthread_mutex_unlock", "i32")
_malloc, _free, _memcmp = Foreign("malloc"), Foreign("free", "void"), Foreign("memcmp", "i32")


@record
class Api(Structure):
    """The addresses of the CUDA driver's functions of these names."""

    cuCtxPushCurrent_v2: Word
    cuCtxPopCurrent_v2: Word
    cuLaunchKernel: Word
    cuMemsetD8Async: Word
    cuMemcpyDtoDAsync_v2: Word
    cuEventRecord: Word
    cuStreamWaitEvent: Word
    cuStreamBeginCapture_v2: Word
    cuStreamEndCapture: Word
    cuGraphInstantiateWithFlags: Word
    cuGraphDestroy: Word
    cuGraphLaunch: Word
    cuGraphExecDestroy: Word


@record
class Queue(Structure):
    """Nothing is sent while there is an `error`, which Python reads when it waits. `mutex` is never held in Python.

    Other libraries may use the arrays that they lend at any moment, each on its stream among the `lenders`. So while
    there are any, a hold counts only if it `is_firm`: no Python runs until it ends.
    """

    api: Word
    context: Word
    side_stream: Word
    event: Word
    mutex: Word
    orders: Word
    known: Word
    reports: Word
    stream: Word
    error: Word
    used: Word
    count: Word
    oldest: Word
    expected: Word
    holder: Word
    is_firm: Word
    lenders: Word
    lender_count: Word
    turn: Word
    may_report: Word
    mover: Word
    workspace: Word
    workspace_bytes: Word
    arena: Word
    arena_bytes: Word


@record
class Move(Structure):
    """After the queue's address, as in `move.cu`. Each axis follows: its extent, and its strides to and from."""

    queue: Word
    to: Word
    source: Word
    filling: Word
    item: Word
    count: Word
    operation: Word
    rank: Word

    def __add__(self, size: int) -> Word:
        """For type checkers: to native code, a record is its address."""


# Sending


@native
def _issue(queue: Queue, stream: Word) -> Word:
    api: Api = queue.api
    order, parameter, failure = queue.orders, stack(1), 0
    while order < queue.orders + 8 * queue.used and not failure:
        if order[1] == _CLEAR:
            failure = call(api.cuMemsetD8Async, order[2], 0, order[3], stream)
        elif order[1] == _COPY:
            failure = call(api.cuMemcpyDtoDAsync_v2, order[2], order[3], order[4], stream)
        else:
            parameter[0] = order + 32
            failure = call(api.cuLaunchKernel, order[1], order[2], 1, 1, order[3], 1, 1, 0, stream, parameter, 0)
        order += 8 * order[0]
    return failure


@native
def _capture(queue: Queue) -> Word:
    """A graph is only a saving, so a failure to make one is no error."""
    api: Api = queue.api
    graph, made = stack(1), stack(1)
    if call(api.cuStreamBeginCapture_v2, queue.side_stream, _RELAXED_CAPTURE):
        return _NO_GRAPH
    failure = _issue(queue, queue.side_stream)
    if call(api.cuStreamEndCapture, queue.side_stream, graph):
        return _NO_GRAPH
    failure = failure or call(api.cuGraphInstantiateWithFlags, made, graph[0], 0)
    call(api.cuGraphDestroy, graph[0])
    return _NO_GRAPH if failure else made[0]


@native
def _forget(queue: Queue, known: Word) -> None:
    api: Api = queue.api
    if known[3] and known[3] != _NO_GRAPH:
        call(api.cuGraphExecDestroy, known[3])  # CUDA lets a launch of it finish
    _free(known[2])
    known[0], known[1], known[2], known[3] = 0, 0, 0, 0


@native
def _graph(queue: Queue) -> Word:
    """For the batch, unless that is new. Batches tend to come again in their first order, which spares the hash."""
    orders, size, digest = queue.orders, queue.used, 0
    known = queue.known + 8 * KNOWN_WORDS * queue.expected
    if known[1] == size and known[2] and not _memcmp(known[2], orders, 8 * size):
        queue.expected = queue.expected + 1 & MOST_KNOWN - 1
        return known[3]
    for k in range(size):
        digest = digest * 33 + (digest >> 31) + orders[k]
    for k in range(MOST_KNOWN):
        known = queue.known + 8 * KNOWN_WORDS * k
        if known[0] == digest and known[1] == size:
            queue.expected = k + 1 & MOST_KNOWN - 1
            if not known[3]:
                known[2] = _malloc(8 * size)
                known[3] = _capture(queue) if known[2] and memcpy(known[2], orders, 8 * size) else _NO_GRAPH
            return _NO_GRAPH if known[3] == _NO_GRAPH or _memcmp(known[2], orders, 8 * size) else known[3]
    known = queue.known + 8 * KNOWN_WORDS * queue.oldest
    _forget(queue, known)
    known[0], known[1], queue.oldest = digest, size, queue.oldest + 1 & MOST_KNOWN - 1
    return _NO_GRAPH


@native
def _wait_for(queue: Queue, first: Word, then: Word) -> None:
    api: Api = queue.api
    if first != then and not queue.error:
        queue.error = call(api.cuEventRecord, queue.event, first)
    if first != then and not queue.error:
        queue.error = call(api.cuStreamWaitEvent, then, queue.event, 0)


@inline
def _enter(queue: Queue) -> Word:
    """The thread's current device is the caller's, so ours is current only until `_leave`."""
    api: Api = queue.api
    failure = call(api.cuCtxPushCurrent_v2, queue.context)
    queue.error = queue.error if queue.error else failure
    return not failure


@inline
def _leave(queue: Queue) -> None:
    api: Api = queue.api
    call(api.cuCtxPopCurrent_v2, stack(1))


@native
def _send(queue: Queue) -> None:
    """The batch comes after all that lenders have sent, and before all that they will."""
    api: Api = queue.api
    if (queue.count or queue.lender_count) and _enter(queue):
        for k in range(queue.lender_count):
            _wait_for(queue, queue.lenders[k], queue.stream)
        if not queue.error:
            graph = _graph(queue) if queue.count >= _LEAST_IN_A_GRAPH and queue.holder else _NO_GRAPH
            is_new = graph == _NO_GRAPH
            queue.error = _issue(queue, queue.stream) if is_new else call(api.cuGraphLaunch, graph, queue.stream)
        for k in range(queue.lender_count):
            _wait_for(queue, queue.stream, queue.lenders[k])
        _leave(queue)
    queue.used, queue.count = 0, 0


# Writing orders, with the mutex held


@inline
def _new_order(queue: Queue, words: Word, kind: Word) -> Word:
    if queue.count >= _FULL_ORDERS or queue.used >= _FULL_WORDS:
        _send(queue)
    order = queue.orders + 8 * queue.used
    order[0], order[1], queue.used, queue.count = words, kind, queue.used + words, queue.count + 1
    return order


@native
def _clear(queue: Queue, address: Word, size: Word) -> None:
    if size:
        order = _new_order(queue, 4, _CLEAR)
        order[2], order[3] = address, size


@native
def _copy(queue: Queue, to: Word, source: Word, size: Word) -> None:
    order = _new_order(queue, 5, _COPY)
    order[2], order[3], order[4] = to, source, size


@native
def begin_stage(queue: Queue, workspace_bytes: Word, needs_arena: Word) -> Word:
    """Returns whether there is room. If so, `end_stage` must follow."""
    _acquire(queue.mutex)
    if workspace_bytes >= 0 and workspace_bytes <= queue.workspace_bytes and (queue.arena or not needs_arena):
        return True
    _release(queue.mutex)
    return False


@native
def end_stage(queue: Queue) -> None:
    if queue.holder != py.this_thread() or (queue.lender_count and not queue.is_firm):
        _send(queue)
    _release(queue.mutex)


@native
def clear_temporary(queue: Queue, offset: Word, size: Word) -> None:
    _clear(queue, queue.workspace + offset, size)


@native
def empty_arena(queue: Queue) -> None:
    _clear(queue, queue.arena, 8)


@native
def add_launch(
    queue: Queue,
    function: Word,
    blocks: Word,
    threads: Word,
    first_site: Word,
    block: Word,
    words: Word,
    offsets: Word,
    temporaries: Word,
) -> None:
    """The arguments are the prelude's `Launch`, the block, and the temporaries' addresses."""
    order = _new_order(queue, 9 + words + temporaries, function)
    order[2], order[3], order[4], order[5], order[6] = blocks, threads, queue.reports, queue.turn, first_site
    order[7], order[8] = queue.arena, queue.arena_bytes
    memcpy(order + 72, block, 8 * words)
    for k in range(temporaries):
        order[9 + words + k] = queue.workspace + offsets[k]
    queue.turn, queue.may_report = 1 - queue.turn, True


# What Python and tapes call


@native
def move(given: Move) -> Word:
    """With no source, it fills. The axes must be merged."""
    queue: Queue = given.queue
    axes, size = given + 64, given.count * given.item
    is_dense = not given.rank or (given.rank == 1 and axes[1] == given.item)
    is_dense = is_dense and given.operation == COPY
    if not size:
        return 0
    begin_stage(queue, 0, False)
    if is_dense and not given.source and not given.filling:
        _clear(queue, given.to, size)
    elif is_dense and given.source and (not given.rank or axes[2] == given.item):
        _copy(queue, given.to, given.source, size)
    else:
        order = _new_order(queue, 3 + MOVE_WORDS, queue.mover)
        order[2], order[3] = min((given.count + BLOCK - 1) // BLOCK, _MOST_BLOCKS_FOR_A_MOVE), BLOCK
        for k in range(1, MOVE_WORDS):
            order[3 + k] = (given + 8 * k)[0] if k < 8 + 3 * given.rank else 0
    end_stage(queue)
    return 0


@native
def flush(queue: Queue) -> None:
    _acquire(queue.mutex)
    _send(queue)
    _release(queue.mutex)


@native
def hold(queue: Queue, holder: Word, is_firm: Word) -> None:
    """Every hold starts at turn 0, or the same work would not be the same words."""
    _acquire(queue.mutex)
    _send(queue)
    if holder and queue.turn:
        _copy(queue, queue.reports, queue.reports + 8, 8)
        _send(queue)
        queue.turn = 0
    queue.holder, queue.is_firm = holder, is_firm
    _release(queue.mutex)


@native
def follow(queue: Queue, stream: Word, lenders: Word, count: Word) -> None:
    """Goes on in this stream, with these lenders."""
    _acquire(queue.mutex)
    _send(queue)
    if stream != queue.stream and _enter(queue):
        _wait_for(queue, queue.stream, stream)
        _leave(queue)
    queue.stream, queue.lenders, queue.lender_count = stream, lenders, count
    _release(queue.mutex)


@native
def set_room(queue: Queue, workspace: Word, workspace_bytes: Word, arena: Word, arena_bytes: Word) -> None:
    _acquire(queue.mutex)
    queue.workspace, queue.workspace_bytes = workspace, workspace_bytes
    queue.arena, queue.arena_bytes = arena, arena_bytes
    _release(queue.mutex)


@native
def forget_graphs(queue: Queue) -> None:
    _acquire(queue.mutex)
    if _enter(queue):
        for k in range(MOST_KNOWN):
            _forget(queue, queue.known + 8 * KNOWN_WORDS * k)
        _leave(queue)
    _release(queue.mutex)


@native
def call_python(pair: Word, request: Word, a: Word, b: Word) -> Word:
    """Calls a tuple's first item. No exception can cross native code, not even a Ctrl-C, so one joins the second."""
    state, given = py.enter_interpreter(), stack(3)
    given[0], given[1], given[2] = py.new_int(request), py.new_int(a), py.new_int(b)
    result = 0 if py.pending_error() else py.call_with((pair + py.ITEMS)[0], given, 3, 0)
    py.drop(result)
    for k in range(3):
        py.drop(given[k])
    if not result:
        py.fetch_error(given, given + 8, given + 16)
        py.normalise_error(given, given + 8, given + 16)
        py.append((pair + py.ITEMS)[1], given[1])
        for k in range(3):
            py.drop(given[k])
    py.leave_interpreter(state)
    return not result


ENTRIES = (
    begin_stage, end_stage, clear_temporary, empty_arena, add_launch, call_python,
    move, flush, hold, follow, set_room, forget_graphs,
)  # fmt: skip
