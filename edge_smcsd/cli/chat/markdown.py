"""Markdown as styles on the model's own characters. A parser would take 2*3*4 for emphasis, and reflow bare code."""

import re

from rich.syntax import Syntax
from rich.text import Text

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+#-]*)[^`]*")
# Code, or bold words. Their stars are all that is ever left out, and only where they stand apart from other text.
_INLINE = re.compile(r"(`[^`]+`)|(?<!\S)\*\*(\w(?:[^*`]*[^*`\s])?)\*\*(?=[.,:;!?]*(?!\S))")


_INDENTED = re.compile(r"\s+(?![-*+] |\d+\. )\S")  # and no item of a list
_HEADING = re.compile(r"#{1,6} ")


class Styler:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._fence = ""  # that opened the block of code in which we are
        self._syntax = Syntax("", "text")

    def is_code(self, line: str) -> bool:
        return not self._enabled or bool(self._fence) or bool(_INDENTED.match(line))

    def styled(self, line: str) -> Text:
        if not self._enabled:
            return Text(line)
        if _FENCE.fullmatch(line):
            return Text(line, "dim")
        if self._fence:
            return Text(line, spans=self._syntax.highlight(line).spans)
        if self.is_code(line):
            return Text(line)
        text = Text(style="bold" if _HEADING.match(line) else "")
        at = 0
        for found in _INLINE.finditer(line):
            code, bold = found.groups()
            text.append(line[at : found.start()])
            text.append(code or bold, "cyan" if code else "bold")
            at = found.end()
        return text.append(line[at:])

    def move_past(self, line: str) -> None:
        """Call it once a line is whole, since it may open or close a block of code."""
        found = _FENCE.fullmatch(line)
        if not found:
            return
        fence, language = found.groups()
        if not self._fence:
            self._fence = fence
            self._syntax = Syntax("", language or "text", theme="ansi_dark", tab_size=0)
        elif fence.startswith(self._fence) and not language:
            self._fence = ""
