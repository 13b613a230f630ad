"""A report as one page that needs no other file, no network and no script."""

from collections import Counter
from html import escape

from adcc._version import __version__
from adcc.check.report import TABLE_HEADINGS, Check, Finding, InputResult, Report, counted, table_row
from adcc.cli.gradcheck_charts import error_curve, heat_maps
from adcc.cli.gradcheck_graph import graph
from adcc.cli.gradcheck_norms import norm_chart
from adcc.ir.diagnostics import Span

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --dim: #5d6878; --paper: #f5f6f8; --card: #fff; --line: #d9dee6;
  --good: #17753b; --bad: #c02b2b; --doubt: #946200; --accent: #2b5fc0; --faint: #9aa3b1;
  --hues: 42%; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --dim: #9aa5b5; --paper: #14171c; --card: #1d222a;
  --line: #353d49; --good: #5fcf8a; --bad: #ff8080; --doubt: #e5b454; --accent: #86aefc; --faint: #687384;
  --hues: 66%; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 72rem;
  margin: 0 auto; padding: 1.5rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; } h2 { font-size: 1.1rem; margin: 0 0 .75rem; } a { color: var(--accent); }
section, nav { background: var(--card); border: 1px solid var(--line); border-radius: 8px; padding: 1rem 1.25rem;
  margin-top: 1rem; overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; }
th { color: var(--dim); border-bottom: 1px solid var(--line); }
code, pre { font: 13px/1.45 ui-monospace, monospace; } p { margin: .4rem 0; }
pre { background: var(--paper); padding: .5rem .75rem; border-radius: 6px; overflow-x: auto; margin: .25rem 0 .5rem; }
.pass, .ok { color: var(--good); } .fail, .wrong, .error { color: var(--bad); }
.inconclusive, .warning, .nonsmooth, .undecided { color: var(--doubt); }
.dim, .note, figcaption { color: var(--dim); }
article { border-left: 4px solid; padding-left: .9rem; margin: 1rem 0; } article > * { color: var(--ink); }
summary { cursor: pointer; margin-top: .75rem; font-weight: 600; }
.charts { display: flex; flex-wrap: wrap; gap: 1rem 1.25rem; margin-top: .5rem; } figure { margin: 0; width: 216px; }
figure.curve { width: 360px; } figcaption { font-size: 13px; } svg { display: block; max-width: 100%; }
svg text { fill: var(--dim); font-size: 11px; } .grid { stroke: var(--line); } .blank { fill: var(--line); }
.series { fill: none; stroke: var(--accent); stroke-width: 1.5; } .point { fill: var(--accent); }
.chosen { stroke: var(--doubt); stroke-dasharray: 4 3; }
figure.norms, figure.graph { width: auto; margin-top: .5rem; } figcaption { max-width: 720px; }
.norms svg { height: auto; } .norms polyline { fill: none; stroke: currentColor; stroke-width: 1.5; }
.norms circle { fill: currentColor; } .norms g:hover polyline { stroke-width: 3; } .other { color: var(--faint); }
.key { font-size: 13px; margin-right: .75rem; display: inline-block; } .key i { display: inline-block; width: .7em;
  height: .7em; border-radius: 50%; margin-right: .35em; background: currentColor; }
.hue0 { color: hsl(217 80% var(--hues)); } .hue1 { color: hsl(28 95% var(--hues)); }
.hue2 { color: hsl(140 55% var(--hues)); } .hue3 { color: hsl(335 75% var(--hues)); }
.hue4 { color: hsl(270 60% var(--hues)); } .hue5 { color: hsl(187 80% var(--hues)); }
.hue6 { color: hsl(55 75% var(--hues)); } .hue7 { color: var(--ink); }
.scrolls { overflow-x: auto; margin-bottom: .5rem; } .scrolls svg { height: auto; }
.on { color: var(--accent); } .off { color: var(--faint); }
.link path { fill: none; stroke: currentColor; } .link.on path { stroke-width: 1.5; }
.link .head { fill: currentColor; stroke: none; } .link:hover { color: var(--ink); stroke-width: 2; }
.node rect { stroke: currentColor; stroke-width: 1.5; fill: color-mix(in srgb, currentColor 16%, var(--card)); }
.node.field rect { fill: var(--card); } .node.custom rect { stroke-dasharray: 5 2; }
.node.error rect, .node.warning rect { stroke-width: 2.5; }
.node text { font: 12px ui-monospace, monospace; fill: var(--ink); } .node tspan, .node.off text { fill: var(--dim); }
.node.error tspan, .node.warning tspan { fill: currentColor; }
"""


def page(report: Report) -> str:
    levels = Counter(found.level for found in report.findings)
    tallies = [counted(levels[level], level) for level in ("error", "warning", *["note"] * bool(levels["note"]))]
    counts = ", ".join([counted(len(report.checks), "check"), *tallies])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>adcc gradcheck</title><style>{_STYLE}</style></head><body>
<h1>Gradient check: {_status("pass" if report.ok else "fail")}</h1>
<p class="dim">{counts}. Made by adcc {__version__}.</p>
{_contents(report) if len(report.checks) > 1 else ""}
{"".join(_section(number, check) for number, check in enumerate(report.checks))}
</body></html>
"""


def _status(word: str) -> str:
    return f'<b class="{escape(word)}">{escape(word)}</b>'


def _table(headings: tuple[str, ...], rows: list[list[str]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{heading}</th>' for heading in headings)}</tr>{body}</table>"


def _contents(report: Report) -> str:
    rows = [
        [
            f'<a href="#check{number}">{escape(check.file)}</a>',
            escape(check.target),
            _status(check.status),
            escape(", ".join(dict.fromkeys(f.kind + " (note)" * (f.level == "note") for f in check.findings))),
        ]
        for number, check in enumerate(report.checks)
    ]
    return f"<nav>{_table(('file', 'target', 'status', 'findings'), rows)}</nav>"


def _section(number: int, check: Check) -> str:
    rows = [[*map(escape, table_row(row)[:-1]), _status(row.result)] for row in check.inputs]
    parts = [
        f"<h2>{escape(check.file)}, {escape(check.target)}: {_status(check.status)}</h2>",
        _table(TABLE_HEADINGS, rows) if rows else "",
        *(f'<p class="dim">Note: {_prose(note)}.</p>' for note in check.notes),
        *map(_finding, check.findings),
        *(_charts(row, is_open=row.result != "ok" or row is check.inputs[0]) for row in check.inputs),
        _folded("The gradient over the tape", norm_chart(check._flow)) if check._flow else "",
        _folded("Kernels and fields", graph(check._flow, check.problems)) if check._flow else "",
    ]
    return f'<section id="check{number}">{"".join(parts)}</section>\n'


def _prose(text: str) -> str:
    """Backticks mark code."""
    return "".join(f"<code>{part}</code>" if k % 2 else part for k, part in enumerate(escape(text).split("`")))


def _excerpt(span: Span | None, label: str = "") -> str:
    if span is None:
        return ""
    lines = escape("\n".join(span.excerpt()))
    place = f'<p class="dim">{escape(str(span))}{label and ": "}{_prose(label)}</p>'
    return place + f"<pre>{lines}</pre>" * bool(lines)


def _finding(found: Finding) -> str:
    title = escape(f"{found.level}[{found.kind}]")
    parts = [
        f'<p><b class="{escape(found.level)}">{title}</b> {_prose(found.message)}</p>',
        _excerpt(found._span),
        *(_excerpt(span, label) for label, span in found._related),
        f"<p><b>Help:</b> {_prose(found.help)}</p>" if found.help else "",
    ]
    return f'<article class="{escape(found.level)}">{"".join(parts)}</article>'


def _charts(row: InputResult, *, is_open: bool) -> str:
    plots = row._plots
    title = f'{escape(table_row(row)[0])} <span class="dim">{escape(plots.map_label)}</span>'
    figures = error_curve(plots, row.step) + heat_maps(plots)
    return _folded(title, figures and f'<div class="charts">{figures}</div>', is_open=is_open)


def _folded(title: str, body: str, *, is_open: bool = True) -> str:
    return body and f"<details{' open' * is_open}><summary>{title}</summary>{body}</details>"
