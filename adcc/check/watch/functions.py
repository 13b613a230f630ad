"""Follows a program's `torch.autograd.Function`s, and checks some calls of each once their backward pass is over."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from adcc.check.faults.reentrancy import described
from adcc.check.replay.variables import Variables, apply
from adcc.check.report import Check, counted
from adcc.check.verify import check_at
from adcc.check.watch.checker import Checker, restoring
from adcc.check.watch.events import Cleared, Launched, Written
from adcc.check.watch.function_findings import changed_meanwhile, excuse_stand_ins, is_narrow, say_why
from adcc.check.watch.recording import Recording
from adcc.check.watch.torch_calls import FunctionCall
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.lang.tensors import is_tensor
from adcc.parse.trace import caller_span, is_go_between
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import watchers
from adcc.tape.context import current
from adcc.tape.steps import definition

_LARGE = 8 << 20  # bytes of fields, past which a check costs too much to be made for several calls
_ALWAYS_KEPT = 8  # of a function's calls; after that the latest, and each whose number is a power of two


class Run(Protocol):
    recording: Recording
    depth: int  # of calls into a `Function`
    launches: int
    taped: dict[Storage, None]  # what tapes have used within such calls

    def restart(self) -> None: ...

    def stop(self) -> None: ...


class Functions:
    """Listens to PyTorch for a run's watcher. `explained` is a failure of the program's own gradcheck."""

    def __init__(self, run: Run, checker: Checker) -> None:
        self._run, self._checker, self._variables = run, checker, Variables()
        self._calls: dict[type, list[FunctionCall]] = {}
        self._taped: dict[type, dict[Storage, None]] = {}
        self._reversed: dict[type, Span | None] = {}
        self.in_gradcheck = self._is_narrow = False
        self.held: dict[object, tuple[Check, bool]] = {}  # checks of bridges, until that gradcheck ends
        self.explained: BaseException | None = None

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    @property
    def _is_watching(self) -> bool:
        return watchers[-1:] == [self._run] and current() is None and not self._run.depth

    def applying(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], work: Callable[[], Any]) -> Any:
        torch, tensors = sys.modules["torch"], [arg for arg in args if is_tensor(arg)]
        if is_go_between(function.__module__) or torch.compiler.is_compiling() or not self._is_watching:
            return work()
        if function in self._reversed:  # the program has gone on, though it kept its graph
            self._come_due()
        is_plain = not torch._C._are_functorch_transforms_active() and all(map(_is_plain, tensors))
        call = None
        if is_plain and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            call = FunctionCall(function, args, kwargs, self._run.recording)
            self._variables.watch(function.forward, function.backward, *args)
            self._variables.changes()
            call.variables = self._variables.now()
        results, has_launched = self._inside(function, work)
        if has_launched and not is_plain:
            reason = "it runs under a `torch.func` transform, or on tensors that are not dense floats on the CPU"
            self._checker.leave_unchecked(f"`{function.__name__}`", definition(function.forward), reason)
        outputs = [
            one for one in (results if isinstance(results, tuple) else [results]) if is_tensor(one) and one.grad_fn
        ]
        if call and outputs:
            calls, call.end = self._calls.setdefault(function, []), len(call.recording.events)
            call.number = calls[-1].number + 1 if calls else 1
            if calls and calls[-1].number > _ALWAYS_KEPT and calls[-1].number.bit_count() > 1 and not calls[-1].given:
                calls.pop()
            calls.append(call)
            outputs[0].grad_fn._adcc_call = (calls, call.number, has_launched)
        return results

    def _inside(self, function: type, work: Callable[[], Any]) -> tuple[Any, bool]:
        run, before = self._run, self._run.launches
        run.depth += 1
        try:
            return work(), run.launches > before
        finally:
            run.depth -= 1
            self._taped.setdefault(function, {}).update(run.taped)
            run.taped.clear()

    def going_back(self, ctx: Any, given: tuple[Any, ...], work: Callable[[], Any]) -> Any:
        function = ctx._forward_cls
        if is_go_between(function.__module__) or not self._is_watching:
            return work()
        calls, number, has_launched = getattr(ctx, "_adcc_call", ((), 0, False))
        call = next((call for call in calls if call.number == number and call.given is None), None)
        recording, position = self._run.recording, len(self._run.recording.events)
        having = [s for s in recording.storages if s.channels[GRAD] is not None and not s.foreign] if call else []
        carried, seeds = {s for s in having if s.channel(GRAD).any()}, _copies(given if call else ())
        returned, launches_now = self._inside(function, work)
        if number and (has_launched or launches_now):
            self._reversed.setdefault(function, caller_span())
        if call:
            call.given, call.returned = seeds, _copies(returned if isinstance(returned, tuple) else [returned])
            for event in recording.events[position:]:
                if isinstance(event, Launched) and event.roles.reads:
                    break
                is_whole = isinstance(event, Written) and event.channel == GRAD and event.index is None
                carried -= event.roles.wipes if isinstance(event, Launched) else {event.storage} if is_whole else set()  # type: ignore[attr-defined]
                carried = set() if isinstance(event, Cleared) else carried
            launches = (event for event in recording.events[position:] if isinstance(event, Launched))
            call.is_self_contained = all(carried.isdisjoint(launch.roles.reads) for launch in launches)
        return returned

    def running_engine(self, keeps_graph: bool, work: Callable[[], Any]) -> Any:
        """A graph that is kept may go backward again, and must not meet what a check leaves in the log."""
        if not self._is_watching:
            return work()
        result = work()
        if not keeps_graph:
            self._come_due()
        return result

    def _come_due(self) -> None:
        if self._reversed and not self.in_gradcheck:
            if not all(map(self._checker.wants, self._reversed)):
                self._run.stop()
            self.check_all(may_stop=True)

    def running_gradcheck(self, work: Callable[[], Any]) -> Any:
        if not self._is_watching or self.in_gradcheck:
            return work()
        place, self.in_gradcheck = caller_span(), True
        try:
            result = work()
        except RuntimeError as failure:
            if type(failure).__name__ == "GradcheckError" and (self._reversed or self.held):
                for check, is_single in self.held.values():
                    say_why(check, place, str(failure), is_narrow=is_single)
                self.check_all((place, str(failure)))
                self.explained = failure
            raise
        finally:
            self.in_gradcheck = False
            while self.held:
                source, (check, _) = self.held.popitem()
                self._checker.deliver(source, check)
        self.check_all()
        return result

    def check_all(self, failure: tuple[Span | None, str] | None = None, *, may_stop: bool = False) -> None:
        """The `failure` is that of the program's own gradcheck: its place and its text."""
        if not self._reversed:
            return
        self._run.restart()
        due, self._reversed = self._reversed, {}
        self._variables.changes()
        present = self._variables.now()
        calls = [c for function in due for c in self._calls.get(function, []) if c.given is not None]
        calls = [call for call in calls if failure or self._checker.wants(call.function)]
        results: dict[type, list[Check]] = {}
        storages = {
            storage: None for call in calls for storage in (*call.recording.storages, *self._taped[call.function])
        }
        is_large = sum(storage.values.nbytes for storage in storages if not storage.foreign) > _LARGE
        ends_run = may_stop and is_large and self._checker.most == 1  # which spares a copy of all fields
        with self._checker.working(), restoring(() if ends_run else storages):
            try:
                for call in sorted(calls, key=lambda call: call.position):
                    done = results.setdefault(call.function, [])
                    if not (done and (is_large or done[-1].status == "fail")):
                        apply(self._variables.start + call.variables)
                        done.append(self._check(call, is_brief=bool(done)))
            finally:
                apply(present)
        for function, checks in results.items():
            total, check = self._calls.pop(function)[-1].number, _gravest(checks)
            if total > 1 and not failure:
                check.notes.append(
                    f"{len(checks):,} of its {counted(total, 'call')} {'was' if len(checks) == 1 else 'were'} checked"
                )
            if failure:
                say_why(check, *failure, is_narrow=self._is_narrow)
            self._checker.deliver(function, check)
        for function in due.keys() - results.keys():
            if self._checker.wants(function):
                self._checker.leave_unchecked(f"`{function.__name__}`", due[function], "none of its calls was kept")
        if ends_run:
            self._run.stop()

    def _check(self, call: FunctionCall, *, is_brief: bool) -> Check:
        check = check_at(f"function {call.function.__name__}", definition(call.function.forward))
        calls = self._calls[call.function]
        call.state = calls[1].taken_from(calls[0]) if len(calls) > 1 else ()
        call.taped = list(self._taped[call.function])
        call.recording.rewind(call.position, is_last=False)
        try:
            history = call.record(self._checker.memory_limit, self._checker.options.seed)
        except Exception as failure:
            check.give_up(f"it cannot be checked, because another call of it {described(failure)}")
            return check
        self._is_narrow = is_narrow(history)
        options = replace(self._checker.options, is_brief=is_brief)
        with history.narrowed():
            wrt = [*call.inputs.values(), *call.state]
            self._checker.verify(history, None, wrt, check, call.span, options=options)
            if call.state:
                excuse_stand_ins(check, {storage.name for storage in call.inputs.values()})
            elif check.status == "pass" and call.is_self_contained:
                check.findings += filter(None, [changed_meanwhile(call, history)])
        return self._checker.settled(check)


def _is_plain(tensor: Any) -> bool:
    return tensor.is_cpu and not (tensor.is_sparse or tensor.is_complex() or str(tensor.dtype) == "torch.bfloat16")


def _copies(tensors: Sequence[Any]) -> list[Any]:
    return [tensor.detach().clone() if is_tensor(tensor) else None for tensor in tensors]


def _gravest(checks: Sequence[Check]) -> Check:
    check = max(checks, key=lambda check: ("pass", "inconclusive", "fail").index(check.status))
    check.seconds = sum(other.seconds for other in checks)
    return check
