"""A progress bar with the rate and the time left, on stderr and only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


@contextmanager
def progress_bar(title: str, tokens: int, show: bool) -> Iterator[Advance]:
    """Yields a function to call with the number of tokens just done."""
    if not (show and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        TextColumn("{task.completed:,}/{task.total:,} tokens {task.fields[rate]}"),
        TimeRemainingColumn(),
    )
    with Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=tokens, rate="")

        def advance(done: int) -> None:
            bar.advance(task, done)
            if bar.tasks[0].speed:
                bar.update(task, rate=f"{bar.tasks[0].speed:,.0f}/s")

        yield advance
