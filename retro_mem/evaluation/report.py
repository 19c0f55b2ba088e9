"""An evaluation's results, and the ways to show them."""

import json
import os
from pathlib import Path
from typing import Any

from retro_mem.errors import InvalidInput
from retro_mem.evaluation.page import page
from retro_mem.evaluation.tables import as_text, tables_of


class Report(dict[str, Any]):
    """The value that `--json` prints. As a string, it is the tables."""

    def __str__(self) -> str:
        return "\n\n".join(map(as_text, tables_of(self)))

    def html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As HTML or JSON, by the file's name."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".html", ".json"):
            raise InvalidInput(f"A report's name must end in .html or .json, and {path} does not.")
        text = self.html() if path.suffix.lower() == ".html" else json.dumps(self, indent=1) + "\n"
        path.write_text(text, encoding="utf-8")
