"""The text layer with no model: a vocabulary of bytes and markers, and a reply that is given."""

import random
import re

from edge_smcsd.text.prompt import Prompter
from edge_smcsd.text.request import ChatRequest
from edge_smcsd.text.stream import Decoder
from edge_smcsd.text.templates.template import CHATML

MARKER = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]')
END = "</s>"


def flushed(parser, parts):
    """The reasoning, answer and calls of a parser that has given these parts."""
    reasoning, answer, broken_call = map("".join, zip(*parts, parser.flush()))
    return reasoning, answer + broken_call, parser.tool_calls


def read(parser, text, seed=0):
    """In pieces of random lengths."""
    rng, parts = random.Random(seed), []
    while text:
        length = rng.randint(1, 9)
        parts.append(parser.push(text[:length]))
        text = text[length:]
    return flushed(parser, parts)


class Vocabulary:
    start, infill, prefixes_space, longest_token = None, None, False, 40
    bos_text, eos_text, user_defined, ends = "", END, (), frozenset([256])

    def __init__(self, template):
        self.spellings = [END, *sorted(set(MARKER.findall(template)))]
        self.controls = {spelling: 256 + i for i, spelling in enumerate(self.spellings)}
        self.size = 256 + len(self.spellings)
        self._split = re.compile(f"({'|'.join(map(re.escape, self.spellings))})").split

    def encode(self, text, controls=False):
        parts = self._split(text) if controls else [text]
        return [token for i, part in enumerate(parts) for token in ([self.controls[part]] if i % 2 else part.encode())]

    def piece(self, token):
        return bytes([token]) if token < 256 else self.spellings[token - 256].encode()

    def tokens_starting(self, text):
        return [token for token in range(self.size) if self.piece(token).startswith(text)]


class Asked:
    """One request, to which replies are tried."""

    def __init__(self, template=CHATML, messages=({"role": "user", "content": "x"},), **request):
        self.vocabulary = Vocabulary(template)
        self.prompter = Prompter(self.vocabulary, template, 10**6)
        self.ask(messages, **request)

    def ask(self, messages, **request):
        self._request = ChatRequest(messages=messages, **request)
        self._prompt = self.prompter.chat(self._request)
        self.text = b"".join(map(self.vocabulary.piece, self._prompt.tokens)).decode()

    def allows(self, reply, whole=True):
        state = self._prompt.constraint
        for token in self.vocabulary.encode(reply + END * whole, controls=True):
            if state and state.allowed is not None and not state.allowed[token]:
                return False
            state = state and state.after(token)
        return True

    def read(self, reply):
        """Its reasoning, answer and calls."""
        parser = self._prompt.new_parser()
        decoder = Decoder(self.vocabulary, (), parser.markers)
        parts = [parser.push(decoder.push(token)) for token in self.vocabulary.encode(reply, controls=True)]
        return flushed(parser, parts)

    def misfit(self, reply):
        _, answer, calls = self.read(reply)
        return self._prompt.expectation.misfit(answer, calls)
