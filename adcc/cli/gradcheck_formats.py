"""Reports for CI: JSON, JUnit XML and GitHub's workflow commands."""

import json
import os
import re
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

from adcc.check.report import Check, Finding, Report, is_acceptable

_BREAKS = "%\r\n"
_ANNOTATIONS = {"error": "error", "warning": "warning", "note": "notice"}
_NOT_XML = "[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]"


def as_json(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2)


def as_junit(report: Report) -> str:
    """A suite for each file and a case for each check. An inconclusive check is skipped, unless it is `strict`.

    Jenkins refuses a report with any attribute that junit-10.xsd lacks.
    """
    root = ElementTree.Element("testsuites", name="adcc gradcheck")
    for file, checks in groupby(report.checks, lambda check: check.file):
        suite = ElementTree.SubElement(root, "testsuite", name=_xml(file), file=_xml(file))
        suite.extend([_test_case(check, report.strict) for check in checks])
    for group in (root, *root):
        cases = list(group.iter("testcase"))
        group.set("tests", str(len(cases)))
        for name, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            group.set(name, str(len(list(group.iter(tag)))))
        group.set("time", f"{sum(float(case.attrib['time']) for case in cases):.3f}")
    del root.attrib["skipped"]
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "us-ascii").decode()


def _test_case(check: Check, strict: bool) -> ElementTree.Element:
    case = ElementTree.Element(
        "testcase", classname=_xml(check.file), name=_xml(check.target), time=f"{check.seconds:.3f}"
    )
    first = next(iter(check.problems), None)
    message = _xml(first.message if first else "; ".join(check.notes) or check.status)
    if not is_acceptable(check, strict=strict):
        tag = "error" if check.status == "error" else "failure"
        problem = ElementTree.SubElement(case, tag, message=message, type=first.kind if first else check.status)
        problem.text = _xml(str(check))
        return case
    if check.status == "inconclusive":
        ElementTree.SubElement(case, "skipped", message=message)
    ElementTree.SubElement(case, "system-out").text = _xml(str(check))
    return case


def _xml(text: str) -> str:
    return re.sub(_NOT_XML, "\ufffd", text)


def as_annotations(report: Report) -> str:
    lines = []
    for check in report.checks:
        lines += [_annotation(check, found) for found in check.findings]
        if check.status == "inconclusive" and not check.problems:
            text = f"{check.target} is inconclusive: {'; '.join(check.notes)}"
            lines.append(_command("warning", text, file=_in_workspace(check.file), title="inconclusive"))
    passed = sum(is_acceptable(check, strict=report.strict) for check in report.checks)
    return "\n".join([*lines, f"adcc gradcheck: {passed} of {len(report.checks)} checks are fine"])


def _annotation(check: Check, found: Finding) -> str:
    """GitHub shows only the repository's files, so a finding elsewhere goes on the file that was checked."""
    span, file = found._span, found.file and _in_workspace(found.file)
    lines = [f"{span}: {found.message}" if span and (span.in_cell or not file) else found.message]
    lines += [f"{at}: note: {label}" for label, at in found._related]
    lines += [f"help: {found.help}"] * bool(found.help)
    place = {"file": file, "line": found.line} if file else {"file": _in_workspace(check.file)}
    return _command(_ANNOTATIONS[found.level], "\n".join(lines), **place, title=found.kind)


def _in_workspace(file: str) -> str | None:
    """The runner starts paths from the workspace, whatever the step's working directory. None if it lies outside."""
    if not (workspace := os.environ.get("GITHUB_WORKSPACE")):
        return file
    path, root = Path(file).resolve(), Path(workspace).resolve()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else None


def _command(level: str, text: str, **properties: object) -> str:
    listed = ",".join(f"{key}={_escaped(str(value), _BREAKS + ':,')}" for key, value in properties.items() if value)
    return f"::{level} {listed}::{_escaped(text, _BREAKS)}"


def _escaped(text: str, special: str) -> str:
    return "".join(f"%{ord(char):02X}" if char in special else char for char in text)


FORMATS: dict[str, Callable[[Report], str]] = {"json": as_json, "junit": as_junit, "github": as_annotations}
