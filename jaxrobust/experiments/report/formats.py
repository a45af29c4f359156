"""Tables in each output format. Whatever users named a rule or a file, it stays text."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from jaxrobust.experiments.report.tables import Table

# An underscore within a word means nothing in Markdown.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])")
_LATEX_TEXT = str.maketrans(
    {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}
    | {symbol: f"{{{symbol}}}" for symbol in "[]*"}  # or the \\ before them takes them as its argument
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "\n": " "}
)
_GAP = 3  # between two columns in a terminal
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 75rem; padding: 0 1rem; }
h2 { font-size: 1.1rem; margin-top: 2.5rem; }
section { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #ccc; padding: 0.25rem 0.8rem; text-align: left; }
p { color: #555; font-size: 0.9rem; margin: 0.4rem 0; }
img { display: block; margin-top: 2.5rem; max-width: 100%; }
"""


@dataclass(frozen=True)
class Terminal:
    """A table for rich. One that is too wide goes on in further blocks, so that no number is cut."""

    table: Table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = list(zip(self.table.header, *self.table.rows, strict=True))
        labels = columns[: self.table.labels]
        blocks = [[*labels]]
        for column in columns[len(labels) :]:
            width = sum(max(map(cell_len, one)) + _GAP for one in [*blocks[-1], column]) - _GAP
            if width > options.max_width and len(blocks[-1]) > len(labels):
                blocks.append([*labels])
            blocks[-1].append(column)
        yield Text(self.table.title, style="bold")
        for block in blocks:
            header, *rows = ([Text(entry) for entry in row] for row in zip(*block, strict=True))
            heads = (rich.table.Column(name, overflow="fold") for name in header)
            grid = rich.table.Table(*heads, box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
            for row in rows:
                grid.add_row(*row)
            yield from (grid, Text())
        yield Text("".join(f"{note}\n" for note in self.table.notes), style="dim")


def markdown(table: Table) -> str:
    def text(words: str) -> str:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(words.split()))

    rows = [table.header, ["---"] * len(table.header), *table.rows]
    grid = "\n".join(f"| {' | '.join(map(text, row))} |" for row in rows)
    return "\n\n".join([f"## {text(table.title)}", grid, *map(text, table.notes)]) + "\n"


def latex(table: Table) -> str:
    def line(row: Sequence[str]) -> str:
        return " & ".join(entry.translate(_LATEX_TEXT) for entry in row) + r" \\"

    caption = " ".join([f"{table.title}.", *table.notes]).translate(_LATEX_TEXT)
    return "\n".join(
        [
            r"\begin{table} % needs the booktabs package",
            r"\centering",
            rf"\caption{{{caption}}}",
            rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )


def html_table(table: Table) -> str:
    def line(row: Sequence[str], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(entry)}</{tag}>' for entry in row)}</tr>"

    grid = "\n".join([line(table.header, "th"), *map(line, table.rows)])
    notes = "".join(f"<p>{escape(note)}</p>" for note in table.notes)
    return f"<section><h2>{escape(table.title)}</h2>\n<table>\n{grid}\n</table>\n{notes}</section>"


def html_image(png: bytes, description: str) -> str:
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def html_page(title: str, parts: Iterable[str]) -> str:
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>'
    body = "\n".join([f"<h1>{escape(title)}</h1>", *parts])
    return f'<!doctype html>\n<html lang="en">\n<head>{head}</head>\n<body>\n{body}\n</body>\n</html>\n'
