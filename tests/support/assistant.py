"""Tools and schemas for the tests of assistants' requests."""

import tiny

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
# Pushes a random model to close its strings and brackets.
BRIEF = {tiny.token_of(character): 5 for character in '"]},'}
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
# Keeps a random model from a list of calls, and from a second one.
ONE_CALL = {tiny.token_of("["): -50, tiny.END_OF_TURN: 50}


def prompt_text(llm, *arguments, **options):
    return b"".join(
        map(llm.pair.vocabulary.piece, llm.chat(*arguments, max_tokens=1, **options)._channel.prompt_tokens)
    ).decode()
