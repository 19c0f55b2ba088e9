"""The text that a reader sees in an HTML page."""

import re
from html.parser import HTMLParser

_UNSEEN = {"script", "style", "template", "noscript"}
_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "title", "pre", "blockquote", "table", "ul", "ol", "dl", "hr"}
_LINES = {"br", "div", "li", "tr", "dt", "dd", "section", "article", "header", "footer", "nav", "aside", "main", "form"}
_LINES |= {"figure", "figcaption", "caption", "address", "details", "summary", "option", "center"}
_GAPS = "", " ", " | ", "\n", "\n\n"
_SPACE = re.compile(r"[ \t\n\r\f]+")


def page_text(page: str) -> str:
    """A blank line parts paragraphs, and a bar the cells of a row."""
    reader = _Reader()
    reader.feed(page)
    reader.close()
    return "".join(reader.pieces).strip()


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._gap = self._unseen = self._verbatim = 0  # the widest of _GAPS that is due, and two depths

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag == "br" and self._gap == 3:
            self._gap = 4
        self._meet(tag, +1)

    def handle_startendtag(self, tag: str, attrs: object) -> None:
        self.handle_starttag(tag, attrs)
        self._meet(tag, -1)

    def handle_endtag(self, tag: str) -> None:
        self._meet(tag, -1)

    def handle_data(self, data: str) -> None:
        if self._unseen:
            return
        spaced = data if self._verbatim else _SPACE.sub(" ", data)
        if text := spaced if self._verbatim else spaced.strip(" "):
            self.pieces += [_GAPS[max(self._gap, text != spaced and spaced[0] == " ")], text]
            self._gap = 0
        self._gap = max(self._gap, not self._verbatim and spaced.endswith(" "))

    def _meet(self, tag: str, step: int) -> None:
        self._unseen = max(0, self._unseen + step * (tag in _UNSEEN))
        self._verbatim = max(0, self._verbatim + step * (tag == "pre"))
        self._gap = max(self._gap, 4 if tag in _PARAGRAPHS else 3 if tag in _LINES else 2 * (tag in ("td", "th")))
