"""Markdown as styles on the model's own characters. A parser would take 2*3*4 for emphasis, and reflow bare code."""

import re

from rich.syntax import Syntax
from rich.text import Text

_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([\w+#-]*)[^`]*")
# Code, or bold words. Their stars are all that is ever left out, and only where they stand apart from other text.
_INLINE = re.compile(r"(`[^`]+`)|(?<!\S)\*\*(\w(?:[^*`]*[^*`\s])?)\*\*(?=[.,:;!?]*(?!\S))")


class Styler:
    def __init__(self, enabled: bool) -> None:
        self._enabled, self._fence = enabled, ""
        self._syntax = Syntax("", "text")

    def is_code(self, line: str) -> bool:
        return not self._enabled or bool(self._fence) or bool(re.match(r"\s+(?![-*+] |\d+\. )\S", line))

    def styled(self, line: str) -> Text:
        if not self._enabled:
            return Text(line)
        if _FENCE.fullmatch(line):
            return Text(line, "dim")
        if self._fence:
            return Text(line, spans=self._syntax.highlight(line).spans)
        text, at = Text(style="bold" if re.match(r"#{1,6} ", line) else ""), 0
        for found in () if self.is_code(line) else _INLINE.finditer(line):
            text.append(line[at : found.start()]).append(found[1] or found[2], "cyan" if found[1] else "bold")
            at = found.end()
        return text.append(line[at:])

    def move_past(self, line: str) -> None:
        if (found := _FENCE.fullmatch(line)) and not self._fence:
            self._fence, self._syntax = found[1], Syntax("", found[2] or "text", theme="ansi_dark", tab_size=0)
        elif found and found[1].startswith(self._fence) and not found[2]:
            self._fence = ""
