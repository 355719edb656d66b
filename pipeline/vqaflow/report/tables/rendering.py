"""A table of strings, and its output as Markdown, CSV and LaTeX, in each of which user-provided text is escaped."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypedDict

from vqaflow.io.files import escape_formula, read_json, write_json, write_text
from vqaflow.stages.directories import TableDirectory

LATEX_ROWS_PER_TABLE = 36
PUBLISHED_COLUMN_TITLE, DIFFERENCE_COLUMN_TITLE = "Paper†", "Δ"  # these follow the column of their measure
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # at the start of a row, these would be options of \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
    "†": r"\dag{}",
    "‡": r"\ddag{}",
    "§": r"\S{}",
    "α": r"$\alpha$",
    "γ": r"$\gamma$",
    "Δ": r"$\Delta$",
}


class TableFinding(TypedDict):
    sentences: list[str]
    key_numbers: dict[str, str]  # by title; the page highlights them


@dataclass(frozen=True)
class RenderedTable:
    caption: str
    header: list[tuple[str, str]]  # per column, its group (or "") and its title
    rows: list[list[str]]
    bold_flags: list[list[bool]]  # one for each cell of `rows`
    label_column_count: int  # the leading columns, which name the row
    notes: list[str]
    csv_header: list[str]  # the CSV has a column for each number of a cell, such as its mean and its deviation
    csv_rows: list[list[object]]
    findings: list[TableFinding] = field(default_factory=list)
    measure_keys: list[str] = field(default_factory=list)  # of the measures shown, which scores.csv then includes

    @property
    def titles(self) -> list[str]:
        """The column titles for a one-row header, in which the first column of a group is prefixed with that group."""
        pairs = itertools.pairwise([("", ""), *self.header])
        return [title if group in ("", previous) else f"{group}: {title}" for (previous, _), (group, title) in pairs]

    @property
    def full_titles(self) -> list[str]:
        """Each column's "group: title", with the preceding measure's title inserted for a Paper† or Δ column."""
        titles, measure_title = [], ""
        for group, title in self.header:
            measure_title = measure_title if title in (PUBLISHED_COLUMN_TITLE, DIFFERENCE_COLUMN_TITLE) else title
            titles.append(": ".join(filter(None, dict.fromkeys([group, measure_title, title]))))
        return titles

    @classmethod
    def read(cls, directory: TableDirectory) -> RenderedTable:
        return cls(**read_json(directory.rendered_table))

    def write(self, output: TableDirectory) -> None:
        write_text(output.markdown, self.to_markdown())
        write_text(output.latex, self.to_latex())
        write_csv(output.csv, self.csv_header, self.csv_rows)
        write_json(output.rendered_table, asdict(self))

    def to_markdown(self) -> str:
        rows = [list(map(_escape_markdown, self.titles)), *self._format_cells(_escape_markdown, "**{}**")]
        columns = []
        for index, (title, *texts) in enumerate(zip(*rows, strict=True)):
            justify = str.ljust if index < self.label_column_count else str.rjust
            width = max(3, len(title), *map(len, texts))
            columns.append([justify(text, width) for text in (title, justify(":", width, "-"), *texts)])
        table = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
        notes = "\n".join(f"- {_escape_markdown(note)}" for note in self.notes)
        return "\n\n".join(filter(None, [_escape_markdown(self.caption), table, notes])) + "\n"

    def to_latex(self) -> str:
        """Return one table environment per `LATEX_ROWS_PER_TABLE` rows, since a float cannot break across pages."""
        return "".join(map(self._render_latex_table, range(0, len(self.rows), LATEX_ROWS_PER_TABLE)))

    def _format_cells(self, escape: Callable[[str], str], bold_format: str) -> list[list[str]]:
        return [
            [bold_format.format(escape(text)) if is_bold else escape(text) for text, is_bold in zip(*row, strict=True)]
            for row in zip(self.rows, self.bold_flags, strict=True)
        ]

    def _render_latex_table(self, start_row: int) -> str:
        end_row = start_row + LATEX_ROWS_PER_TABLE
        rows = self._format_cells(_escape_latex, r"\textbf{{{}}}")[start_row:end_row]
        notes = " ".join(self.notes) if end_row >= len(self.rows) else ""
        groups = [(group, len(list(span))) for group, span in itertools.groupby(group for group, _ in self.header)]
        header_rows = [[_escape_latex(title) for _, title in self.header]]
        if any(group for group, _ in groups):
            header_rows.insert(0, [rf"\multicolumn{{{span}}}{{c}}{{{_escape_latex(group)}}}" for group, span in groups])
        lines = [
            r"% Needs \usepackage{booktabs,adjustbox}",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.caption)}{' (continued)' if start_row else ''}}}",
            r"\begin{adjustbox}{max width=\linewidth}",
            rf"\begin{{tabular}}{{{('l' * self.label_column_count).ljust(len(self.header), 'r')}}}",
            r"\toprule",
            *(" & ".join(row) + r" \\" for row in header_rows),
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in rows),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{adjustbox}",
            rf"\par\smallskip{{\footnotesize\raggedright {_escape_latex(notes)}\par}}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_csv_cell, row) for row in (header, *rows))
    write_text(path, text.getvalue())


def _escape_csv_cell(cell: object) -> object:
    return escape_formula(cell) if isinstance(cell, str) else cell


def _escape_markdown(text: str) -> str:
    # An underscore within a word starts no emphasis, so it is not escaped.
    return re.sub(r"[\\`*<>|&$~#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return "".join(LATEX_ESCAPES.get(character, character) for character in " ".join(text.split()))
