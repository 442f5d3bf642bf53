"""Reading text, showing text that may come from a model, and laying it out in tables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_LABEL_LETTERS = 48
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


def decoded(contents: bytes) -> str:
    """The text of a file, in whichever encoding its editor saved it."""
    import chardet

    found = chardet.detect(contents, include_encodings=(*_UNICODE, "cp1252"), max_bytes=len(contents) + 1)
    return contents.decode(found["encoding"] or "cp1252", errors="replace")


def printable(text: str) -> str:
    """The text with whatever a terminal would act on, or could not encode, written as an escape."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def plot_label(text: str) -> str:
    """The text's end, safe from matplotlib, which reads what is between dollar signs as a formula."""
    text = printable(text)
    return (text if len(text) <= _LABEL_LETTERS else "…" + text[1 - _LABEL_LETTERS :]).replace("$", r"\$")


def suggestion(wanted: object, names: Iterable[str]) -> str:
    """The end of a message about a mistyped name: "; did you mean 'x'?", or nothing if none is near."""
    import difflib

    by_lower_case = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(str(wanted).lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def listing(names: Sequence[str], limit: int = 8) -> str:
    """The first few names, quoted."""
    shown = ", ".join(map(repr, names[:limit])) or "none"
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"


class Table(NamedTuple):
    """Cells of plain text. `alignment` has a "<" or a ">" for each column."""

    header: Sequence[str]
    alignment: str
    rows: Sequence[Sequence[str]]
    footer: str = ""

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        formats = [f"{side}{width}" for side, width in zip(self.alignment, widths, strict=True)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
        return "\n".join([*lines, printable(self.footer)] if self.footer else lines)

    def html(self) -> str:
        import html

        def line(tag: str, row: Sequence[str]) -> str:
            sides = ("left" if side == "<" else "right" for side in self.alignment)
            cells = (
                f'<{tag} style="text-align: {side}">{html.escape(printable(cell))}</{tag}>'
                for side, cell in zip(sides, row, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        footer = f"<p>{html.escape(printable(self.footer))}</p>" if self.footer else ""
        table = f"<table><thead>{line('th', self.header)}</thead><tbody>{body}</tbody></table>"
        return f'<div style="max-height: 480px; overflow: auto; white-space: nowrap">{table}</div>{footer}'


class Tabular:
    """Prints as its table, in a terminal and in a notebook."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
