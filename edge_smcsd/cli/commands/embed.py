"""`embed`."""

from typing import Any

import click

from ...errors import InputError
from ...settings import EMBEDDING_MODEL
from ..client import Client, refuse_beside_server, server_option
from ..conversations.remote import served_name
from ..conversations.talk import piped_text
from ..output import print_json

AT_ONCE = 256  # texts


@click.command()
@click.argument("texts", nargs=-1)
@click.option(
    "-m", "--model", default=EMBEDDING_MODEL, show_default=True, metavar="NAME|PATH", help="An embedding model."
)
@click.option("--dimensions", type=int, help="Keep only this many of the first.")
@click.option(
    "--truncate/--no-truncate", default=True, help="Cut a text that is longer than the context, or refuse it."
)
@click.option("--ctx", type=int, help="The longest text, in tokens. [default: the model's, up to 2048]")
@click.option("--threads", type=int, help="CPU threads.")
@server_option
def embed(texts: tuple[str, ...], dimensions: int | None, truncate: bool, server: str | None, **loading: Any) -> None:
    """Print a vector in JSON for each argument or, with none, for each piped line."""
    lines = list(texts) or piped_text().removesuffix("\n").split("\n")
    if lines == [""]:
        raise InputError("there is no text: give one as an argument, or pipe lines in")
    parts = [lines[start : start + AT_ONCE] for start in range(0, len(lines), AT_ONCE)]
    if server:
        refuse_beside_server(loading, sent=["model"])
        client = Client(server)
        asked = {"model": served_name(loading["model"]), "dimensions": dimensions, "truncate": truncate}
        for part in parts:
            for row in client.ask("POST", "/v1/embeddings", {**asked, "input": part})["data"]:
                print_json(row["embedding"])
        return
    from ... import load

    with load(**loading) as llm:
        for part in parts:
            for vector in llm.embed(part, dimensions=dimensions, truncate=truncate).vectors.astype(float).round(8):
                print_json(vector.tolist())
