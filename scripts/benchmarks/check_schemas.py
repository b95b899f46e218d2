"""Run schemas and values through our grammars and the final check: which can be written, and which cannot.

FOLDER holds the JSON Schema Test Suite's files for a draft, or those of library_schemas.py.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import click

from edge_smcsd.errors import InputError
from edge_smcsd.text.constraints.contract import Contract
from edge_smcsd.text.constraints.grammar import Grammar, Grammars
from edge_smcsd.text.output import ChannelParser, OutputParser
from edge_smcsd.text.tools.formats import FORMATS, HARMONY, CallFormat
from edge_smcsd.text.tools.grammar import calls_grammar, contract_of


class Bytes:
    """A vocabulary of single bytes."""

    size = 257
    ends = frozenset([256])
    controls: ClassVar[dict[str, int]] = {}
    prefixes_space = False

    def piece(self, token: int) -> bytes:
        return bytes([token])

    def encode(self, text: str, controls: bool = False) -> list[int]:
        return list(text.encode())


GRAMMARS = Grammars(Bytes())


class Use(NamedTuple):
    """Of one schema: as a reply's, or as a tool's in one format."""

    grammar: Grammar
    contract: Contract
    write: Callable[[Any], str]
    read: Callable[[str], Any]

    def outcome(self, value: Any) -> str:
        text = self.write(value)
        after = self.grammar.after_text(text.encode())
        if not (after and after.complete):
            return "cannot be written"
        if self.read(text) != value:
            return "is read back as another value"
        return "is written, and the client is told" if self.contract.misfit(value) else "is written, and passes"


def as_reply(schema: Any) -> Use:
    contract = Contract.of_reply(schema)
    grammar = GRAMMARS.compile(contract.grammar(), (), "schema")
    return Use(grammar, contract, lambda value: json.dumps(value, ensure_ascii=False), json.loads)


def as_tool(schema: Any, form: CallFormat) -> Use:
    tools = {"f": schema}

    def read(text: str) -> Any:
        parser = ChannelParser(None, tools) if form is HARMONY else OutputParser(tools=tools, form=form)
        parser.push(text)
        parser.flush()
        return parser.tool_calls[0].arguments if parser.tool_calls else None

    grammar = GRAMMARS.compile(calls_grammar(tools, form, several=False), (), "tools")
    return Use(grammar, contract_of(schema), lambda value: form.write([{"name": "f", "arguments": value}]), read)


def outcomes(group: dict[str, Any], form: CallFormat | None) -> Iterator[str]:
    try:
        use = as_tool(group["schema"], form) if form else as_reply(group["schema"])
    except InputError:
        use = None
    yield f"a schema {'is used' if use else 'is refused'}"
    for case in group["tests"]:
        kind = "a valid value" if case["valid"] else "an invalid value"
        yield f"{kind} {use.outcome(case['data']) if use else 'has its schema refused'}"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tools", is_flag=True, help="Also use each schema as a tool's, in each format of calls.")
@click.option("--show", metavar="WORDS", multiple=True, help="List the cases whose outcome has these words.")
def main(folder: Path, tools: bool, show: tuple[str, ...]) -> None:
    counts: Counter[str] = Counter()
    for path in sorted(folder.glob("*.json")):
        for group in json.loads(path.read_bytes()):
            found = Counter(one for form in [None, *(FORMATS if tools else ())] for one in outcomes(group, form))
            counts += found
            for outcome, count in found.items():
                if any(words in outcome for words in show):
                    print(f"{path.stem}: {group['description']}: {outcome} ({count})")
    print(*(f"{count:5} {name}" for name, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
