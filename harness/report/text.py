"""Shows a report as text, in a terminal or a log. Plots and images are left to the page."""

import shutil
import sys
from collections.abc import Iterator, Sequence

from harness.report.blocks import NAME_WIDTH, Block, Chapter, Excerpt, Report, Table, Text
from harness.report.terminal import echo, printable

GAP = 2
"""The spaces between two columns."""
ON_ONE_LINE = str.maketrans(dict.fromkeys("\n\t\u2028\u2029", " "))


def show(report: Report, stderr: bool = False) -> None:
    """Prints a report. Its warnings, but for a chapter's own, go to stderr and last, where the eye is at the end."""
    warnings = [each for each in report.blocks if isinstance(each, Text) and each.tone == "warning"]
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = shutil.get_terminal_size().columns if is_terminal else None
    if text := render_text(Report([each for each in report.blocks if each not in warnings]), width):
        echo(text, stderr)
    if warnings:
        echo("\n" * bool(text) + "\n".join(f"warning: {each.text}" for each in warnings), stderr=True)


def render_text(report: Report, width: int | None = None) -> str:
    """With a `width`, a table that has headings is split to fit it. Nothing else is wrapped, and nothing is cut."""
    return printable("\n".join(_lines(report.blocks, width)))


def _lines(blocks: Sequence[Block], width: int | None) -> Iterator[str]:
    """An empty line parts two blocks, unless both are paragraphs."""
    previous = None
    for block in filter(None, blocks):
        if lines := _block_lines(block, width):
            if previous and not (isinstance(previous, Text) and isinstance(block, Text)):
                yield ""
            yield from lines
            previous = block


def _block_lines(block: Block, width: int | None) -> list[str]:
    match block:
        case Text():
            return [block.text]
        case Table():
            return list(_table_lines(block, width))
        case Excerpt():
            return list(_excerpt_lines(block))
        case Chapter() if lines := list(_lines(block.blocks, width)):
            return [block.title, *lines] if block.title else lines
    return []


def _excerpt_lines(excerpt: Excerpt) -> Iterator[str]:
    yield f"{excerpt.title}:"
    width = max((len(str(label)) for label, _ in excerpt.texts), default=0)
    for label, text in excerpt.texts:
        # Every line has the bar, so that a text cannot pose as a label.
        for index, line in enumerate(text.split("\n")):
            margin = f"{'' if index else label!s:>{width}} " if width else ""
            yield f"  {margin}| {line}".rstrip()
    if excerpt.caption:
        yield f"  {excerpt.caption}"


def _table_lines(table: Table, width: int | None) -> Iterator[str]:
    from rich.cells import cell_len  # rich is imported late, to keep `--help` and completion quick

    headings = [each.text for each in table.heading_cells], [each.detail for each in table.heading_cells]
    body = ([f"{cell} !" if cell.warning else str(cell) for cell in row] for row in table.cells)
    rows = [[printable(text).translate(ON_ONE_LINE) for text in row] for row in (*filter(any, headings), *body)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    parts = [list(range(len(widths)))]
    if width and table.headings:
        # Wrapping the rows' names is better than splitting the table.
        widths[0] = min(widths[0], max(NAME_WIDTH, width - sum(each + GAP for each in widths[1:])))
        parts = list(_columns_that_fit(widths, width))
    for index, columns in enumerate(parts):
        if index:
            yield ""
        yield from _grid([[row[each] for each in columns] for row in rows], [widths[each] for each in columns])
    marks = dict.fromkeys(f"! {cell.warning}." for row in table.cells for cell in row if cell.warning)
    if caption := " ".join([*marks, table.caption]).strip():
        yield caption


def _columns_that_fit(widths: list[int], room: int) -> Iterator[list[int]]:
    """Yields the columns of each part of a table. Every part starts with the rows' names."""
    part = [0]
    for column in range(1, len(widths)):
        if part[1:] and sum(widths[each] + GAP for each in part) + widths[column] > room:
            yield part
            part = [0]
        part.append(column)
    yield part


def _grid(rows: list[list[str]], widths: list[int]) -> Iterator[str]:
    import rich.console
    import rich.padding
    import rich.table
    import rich.text

    # The gap is part of each column's width, as releases of rich differ in how they count padding.
    grid = rich.table.Table.grid(*(rich.table.Column(width=each + GAP, overflow="fold") for each in widths))
    for row in rows:
        grid.add_row(*(rich.padding.Padding(rich.text.Text(each), (0, GAP, 0, 0)) for each in row))
    console = rich.console.Console(width=sum(widths) + GAP * len(widths), height=1)
    for line in console.render_lines(grid, pad=False):
        yield "".join(segment.text for segment in line).rstrip()
