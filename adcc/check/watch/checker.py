"""What all kinds of gradient share while a run is watched: the options, the count of checks, and where they go."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from adcc.check.ignoring import settle
from adcc.check.options import CheckOptions
from adcc.check.replay.history import History
from adcc.check.report import Check, Finding
from adcc.check.verify import check_at, verify
from adcc.driver.failures import bad_input, nearest
from adcc.ir.diagnostics import AdccError, Span
from adcc.ir.nodes import GRAD
from adcc.runtime.config import settings
from adcc.runtime.log import log
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import unwatched
from adcc.tape.snapshot import Snapshot

Namer = Callable[[Storage], str]


class NoSuchInput(AdccError):
    pass


@dataclass
class Checker:
    """It checks `most` gradients from each source, or with None all. `progress` is shown a check that is under way."""

    options: CheckOptions
    namer: Callable[[], Namer]
    on_check: Callable[[Check], None]
    progress: Callable[[Check, str, int, int], None] = lambda check, label, done, total: None
    wrt: Sequence[str] = ()
    most: int | None = None
    counts: Counter[object] = field(default_factory=Counter)
    elsewhere: list[Finding] = field(default_factory=list)  # in launches that no check has covered yet
    failure: Exception | None = None  # the checker's own, which the program must not catch
    _unchecked: set[object] = field(default_factory=set)
    _reported: set[object] = field(default_factory=set)

    @property
    def memory_limit(self) -> int | None:
        return settings.options.memory_limit

    def wants(self, source: object) -> bool:
        return self.most is None or self.counts[source] < self.most

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            with unwatched():
                yield
        except Exception as failure:
            self.failure = self.failure or failure
            raise

    def verify(
        self,
        history: History,
        loss: Storage | None,
        wrt: Sequence[Storage] | None,
        check: Check,
        place: Span | None,
        *,
        options: CheckOptions | None = None,
        name_of: Namer | None = None,
        goes_on: bool = False,
    ) -> Check:
        history.name_of = name_of or self.namer()
        if self.wrt:
            wrt, history.are_inputs_named = _chosen(history, self.wrt, check.target), True

        def progress(label: str, done: int, total: int) -> None:
            self.progress(replace(check, findings=check.findings + self.elsewhere), label, done, total)

        return verify(history, loss, wrt, options or self.options, check, place, progress, goes_on=goes_on)

    def settled(self, check: Check) -> Check:
        return settle(check, self.options.ignore)

    def deliver(self, source: object, check: Check, *, takes_others: bool = True) -> None:
        self.counts[source] += 1
        self._reported.update(found._key for found in check.findings)
        if takes_others:
            check.findings += [f for f in self.elsewhere if f._key not in self._reported]
            self.elsewhere.clear()
        self.on_check(self.settled(check))

    def deliver_the_rest(self) -> None:
        if any(found._key not in self._reported for found in self.elsewhere):
            self.deliver(None, Check("", "launches"))

    def leave_unchecked(self, what: str, place: Span | None, reason: str) -> None:
        if (what, place) not in self._unchecked:
            self._unchecked.add((what, place))
            check = check_at(what.replace("`", ""), place)
            check.give_up(f"{what} computes a derivative that was not checked: {reason}")
            self.on_check(check)


@contextmanager
def restoring(storages: Iterable[Storage] = ()) -> Iterator[Snapshot]:
    """Puts these storages back afterwards, and any that are added."""
    try:
        with Snapshot(of_host=True) as snapshot:
            for storage in storages:
                if not storage.has_moved:
                    snapshot.add(storage, (0, GRAD))
            yield snapshot
    finally:
        log.start_generation()


def _chosen(history: History, wanted: Sequence[str], target: str) -> list[Storage]:
    """A name may leave out the objects that hold the field, or stand for all that an object holds."""
    known = {storage: history.name(storage) for storage in history.storages}
    chosen: dict[Storage, None] = {}
    for name in wanted:
        matches = [s for s, full in known.items() if full == name] or [
            storage
            for storage, full in known.items()
            if full.endswith(f".{name}")
            or full.startswith((f"{name}.", f"{name}["))
            or _is_alias(history, storage, name)
        ]
        with_gradient = [storage for storage in matches if storage.channels[GRAD] is not None]
        if not with_gradient:
            names = [full for storage, full in known.items() if storage.channels[GRAD] is not None]
            problem = "has no gradient" if matches else f"is not among the fields of the {target}"
            remedy = (
                "declare it with needs_grad=True" if matches else nearest(name, names, f"they are {', '.join(names)}")
            )
            raise NoSuchInput(bad_input("unknown-name", f"`--wrt {name}`: `{name}` {problem}", remedy).diagnostic)
        chosen.update(dict.fromkeys(with_gradient))
    return list(chosen)


def _is_alias(history: History, storage: Storage, name: str) -> bool:
    """The name by which a kernel knows it."""
    return storage in history.buffers and history.buffers[storage].name == name
