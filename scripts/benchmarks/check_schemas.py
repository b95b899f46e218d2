"""Run the JSON Schema Test Suite's cases through our grammars: which values can be written, and which cannot."""

import json
from collections import Counter
from pathlib import Path

import click

from edge_smcsd.errors import InputError
from edge_smcsd.text.constraints.grammar import Grammars
from edge_smcsd.text.tools.grammar import schema_grammar


class Bytes:
    """A vocabulary of single bytes."""

    size, ends, controls, prefixes_space = 257, frozenset([256]), {}, False

    def piece(self, token: int) -> bytes:
        return bytes([token])

    def encode(self, text: str, controls: bool = False) -> list[int]:
        return list(text.encode())


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    grammars, counts, leaks = Grammars(Bytes()), Counter[str](), Counter[str]()
    for path in sorted(folder.glob("*.json")):
        for group in json.loads(path.read_bytes()):
            try:
                grammar = grammars.compile(schema_grammar(group["schema"]), (), "schema")
            except InputError:
                grammar = None
            for case in group["tests"]:
                after = grammar and grammar.after_text(json.dumps(case["data"], ensure_ascii=False).encode())
                outcome = "can be written" if after and after.complete else "cannot" if grammar else "schema refused"
                counts[f"{'valid' if case['valid'] else 'invalid'}: {outcome}"] += 1
                leaks[path.stem] += outcome == "can be written" and not case["valid"]
    print(*(f"{count:5} {name}" for name, count in sorted(counts.items())), sep="\n")
    print("Invalid values that can be written:", dict(+leaks))


if __name__ == "__main__":
    main()
