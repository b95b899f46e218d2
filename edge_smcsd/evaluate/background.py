"""Long contexts to measure in: reference material in the system prompt, which the question does not concern."""

import bisect
import functools

from ..api.llm import LLM
from ..errors import ContextError
from .samples import asking

STRIDE = 10_007  # characters between the starts of two variants
LONGEST_MEAN_TOKEN = 8  # characters


@functools.cache
def _text() -> str:
    """Python's language reference: real prose of a few hundred pages, which every installation has."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return " ".join(dict.fromkeys(paragraphs))  # topics repeat each other


def background(llm: LLM, question: str, tokens: int, variant: int = 0) -> str:
    """A system prompt that brings this question's prompt to about `tokens`. Variants share no prefix to speak of."""
    text = _text()
    start = variant * STRIDE % len(text)
    most_characters = LONGEST_MEAN_TOKEN * tokens
    text = (text[start:] + text) * (1 + most_characters // len(text))

    def system(characters: int) -> str:
        return f"Handbook {variant + 1}:\n{text[:characters]}\n\nYou are a helpful assistant. Answer the user in full."

    def length(characters: int) -> int:
        try:
            return llm.prompt_length(asking(question, system(characters)))
        except ContextError:
            return llm.info.ctx

    first_too_long = bisect.bisect_right(range(most_characters), tokens, key=length)
    return system(max(0, first_too_long - 1))
