"""Lays out the commands' tables."""

from collections.abc import Sequence

from rankfilter.cli.output import as_text

_WIDER_THAN_ANY_ROW = 1_000_000


def aligned(rows: Sequence[Sequence[str]], *, has_numbers: bool = False) -> list[str]:
    """One whole line of plain text for each row, on a terminal as in a pipe.

    :param has_numbers: the columns after the first are numbers, which stand at the right.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, padding=(0, 2, 0, 0))
    for number in range(len(rows[0])):
        table.add_column(justify="right" if has_numbers and number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(as_text(cell).replace("\n", "").expandtabs()) for cell in row))
    console = Console()
    lines = console.render_lines(table, console.options.update_width(_WIDER_THAN_ANY_ROW), pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
