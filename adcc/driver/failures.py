"""Turns any exception into a message and an exit status, and decides whose fault it is."""

import difflib
import os
import site
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import FrameType, ModuleType

from adcc.ir.diagnostics import AdccError, AdccWarning, Diagnostic, Span

FINE, FOUND_ERROR, BAD_INPUT, BUG, INTERRUPTED = 0, 1, 2, 3, 130

_LOADERS = ("adcc.driver.script", "adcc.driver.shell")
_MOST_CALLERS = 6
_AROUND_TORCH = ("adcc.check.watch.torch_hooks", "adcc.check.watch.functions")  # they only pass its errors on
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_LIBRARIES = tuple(
    folder + os.sep
    for folder in (_PACKAGE, sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)

# The files that commands have run. They are the user's even if they lie among installed packages.
scripts: set[str] = set()


@dataclass(frozen=True)
class Failure:
    """Why a job gave no result. `script_status` is what Python would have exited with, if the script ended itself."""

    diagnostic: Diagnostic
    status: int = BAD_INPUT
    traceback: str = ""
    script_status: int | None = None


def bad_input(code: str, message: str, help: str = "", span: Span | None = None) -> AdccError:
    return AdccError(Diagnostic(code, message, span, help))


def nearest(name: str, known: Iterable[str], otherwise: str) -> str:
    near = difflib.get_close_matches(name, list(known), 1)
    return f"did you mean `{near[0]}`?" if near else otherwise


def is_users_file(file: str) -> bool:
    return file in scripts or not file.startswith(("<", *_LIBRARIES))


def without_foreign_span(diagnostic: Diagnostic) -> Diagnostic:
    """When a command calls into the language, the nearest caller outside adcc is click: no place to show."""
    span = diagnostic.span
    is_foreign = span is not None and not is_users_file(span.file) and f"{os.sep}click{os.sep}" in span.file
    return replace(diagnostic, span=None) if is_foreign else diagnostic


def describe(error: BaseException) -> Failure:
    frames = list(traceback.walk_tb(error.__traceback__))
    places = [Span(frame.f_code.co_filename, line) for frame, line in frames if _is_users(frame)]
    if isinstance(error, (AdccError, AdccWarning)):
        return Failure(replace(without_foreign_span(error.diagnostic), level="error"))
    if isinstance(error, KeyboardInterrupt):
        return Failure(Diagnostic("interrupted", "interrupted", places[-1] if places else None), INTERRUPTED)
    if _is_bug(error, [frame for frame, _ in frames]):
        message = f"this is a bug in adcc, not in your program: {_headline(error)}"
        remedy = "please report it, with the file and the traceback above"
        diagnostic = Diagnostic("internal", message, places[-1] if places else None, remedy)
        return Failure(diagnostic, BUG, "".join(traceback.format_exception(error)))
    if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
        return Failure(_syntax_error(error, error.filename))
    remedy = _remedy(error, frames[-1][0]) if frames else ""
    notes = [("called from here", place) for place in dict.fromkeys(reversed(places[:-1]))][:_MOST_CALLERS]
    diagnostic = Diagnostic("python", _headline(error), places[-1] if places else None, remedy)
    return Failure(replace(diagnostic, notes=(*notes, *_cause(error))), script_status=None if remedy else 1)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_adccs(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] == "adcc"


def _is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


def _is_bug(error: BaseException, frames: list[FrameType]) -> bool:
    """The fault lies with whichever of adcc and the user's code was running last."""
    if isinstance(error, (MemoryError, BrokenPipeError)):
        return False
    if isinstance(error, AttributeError) and frames and frames[-1].f_code.co_name == "__getattr__":
        asking = [frame for frame in frames if frame.f_code.co_name != "__getattr__"][-1:]  # one may call another
        return not any(_is_users(frame) for frame in (*asking, *frames[-2:]))
    for frame in reversed(frames):
        if _module(frame) in _AROUND_TORCH and frame is not frames[-1]:
            continue
        if _is_adccs(frame):
            return _module(frame) not in _LOADERS
        if _is_users(frame):
            return False
    return True


def _headline(error: BaseException) -> str:
    text = str(error).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _cause(error: BaseException) -> list[tuple[str, Span]]:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    frames = [pair for pair in traceback.walk_tb(cause.__traceback__ if cause else None) if _is_users(pair[0])]
    if cause is None or not frames:
        return []
    frame, line = frames[-1]
    return [(f"it follows {_headline(cause)}", Span(frame.f_code.co_filename, line))]


def _syntax_error(error: SyntaxError, file: str) -> Diagnostic:
    line, start = error.lineno or 1, max((error.offset or 0) - 1, 0)
    end = max((error.end_offset or 0) - 1, start + 1) if error.offset and error.end_lineno == line else 0
    is_encoding = "codec" in error.msg or "encoding" in error.msg or "utf-8" in error.msg.lower()
    remedy = "save the file as UTF-8" if is_encoding else "a kernel file must be valid Python"
    return Diagnostic("syntax", error.msg, Span(file, line, start, end), remedy)


def _remedy(error: BaseException, frame: FrameType) -> str:
    """For the mistakes that keep a file from loading. A script may raise any other exception on purpose."""
    name = getattr(error, "name", None) or ""
    if isinstance(error, ImportError):
        is_ours = name.partition(".")[0] in ("taichi", "adcc")
        return "adcc does not have this part of Taichi" if is_ours else "install the package, or correct its name"
    if isinstance(error, NameError):
        return nearest(name, [*frame.f_locals, *frame.f_globals, *frame.f_builtins], "define it before this line")
    if isinstance(error, AttributeError):
        owner = error.obj
        home = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
        if home.partition(".")[0] == "adcc":
            public = [other for other in dir(owner) if not other.startswith("_")]
            return nearest(name, public, "adcc does not have it; check the spelling")
    return "use smaller shapes, or fewer steps" if isinstance(error, MemoryError) else ""
