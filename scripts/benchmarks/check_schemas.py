"""Run the JSON Schema Test Suite's cases through our grammars: which values can be written, and which cannot."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import click

from edge_smcsd.errors import InputError
from edge_smcsd.text.constraints.grammar import Grammar, Grammars
from edge_smcsd.text.constraints.lark import schema_grammar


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


def outcome_of(grammar: Grammar | None, value: Any) -> str:
    if grammar is None:
        return "schema refused"
    after = grammar.after_text(json.dumps(value, ensure_ascii=False).encode())
    return "can be written" if after and after.complete else "cannot"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    grammars = Grammars(Bytes())
    counts: Counter[str] = Counter()
    leaks: Counter[str] = Counter()  # by the suite's file
    for path in sorted(folder.glob("*.json")):
        for group in json.loads(path.read_bytes()):
            try:
                grammar = grammars.compile(schema_grammar(group["schema"]), (), "schema")
            except InputError:
                grammar = None
            for case in group["tests"]:
                outcome = outcome_of(grammar, case["data"])
                counts[f"{'valid' if case['valid'] else 'invalid'}: {outcome}"] += 1
                if outcome == "can be written" and not case["valid"]:
                    leaks[path.stem] += 1
    print(*(f"{count:5} {name}" for name, count in sorted(counts.items())), sep="\n")
    print("Invalid values that can be written:", dict(leaks))


if __name__ == "__main__":
    main()
