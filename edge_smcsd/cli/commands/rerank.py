"""`rerank`."""

from typing import Any

import click

from ...errors import InputError
from ...progress import progress_bar
from ...settings import RERANKING_MODEL
from ..client import Client, refuse_beside_server, server_option
from ..conversations.remote import served_name
from ..conversations.talk import piped_text
from ..output import print_json, printable

AT_ONCE = 256  # texts, in a request


def _scores_here(query: str, texts: list[str], truncate: bool, loading: dict[str, Any]) -> dict[int, float]:
    from ... import load

    with load(**loading) as llm, progress_bar("Ranking") as progress:
        return {one.index: one.score for one in llm.rerank(query, texts, truncate=truncate, progress=progress)}


def _scores_there(client: Client, query: str, texts: list[str], truncate: bool, model: str) -> dict[int, float]:
    scores = {}
    for start in range(0, len(texts), AT_ONCE):
        documents = texts[start : start + AT_ONCE]
        body = {"model": served_name(model), "query": query, "documents": documents, "truncate": truncate}
        for result in client.ask("POST", "/v1/rerank", body, needs="results"):
            scores[start + result["index"]] = result["relevance_score"]
    return scores


@click.command()
@click.argument("query")
@click.argument("texts", nargs=-1)
@click.option("-m", "--model", default=RERANKING_MODEL, show_default=True, metavar="NAME|PATH", help="A reranker.")
@click.option("--top-n", type=click.IntRange(1), help="Print only this many.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list, with each text's index, from 0.")
@click.option(
    "--truncate/--no-truncate", default=True, help="Cut a text that is longer than the context, or refuse it."
)
@click.option(
    "--ctx", type=int, help="The longest query and text together, in tokens. [default: the model's, up to 2048]"
)
@click.option("--threads", type=int, help="CPU threads.")
@server_option
def rerank(
    *,
    query: str,
    texts: tuple[str, ...],
    top_n: int | None,
    as_json: bool,
    truncate: bool,
    server: str | None,
    **loading: Any,
) -> None:
    """Print the TEXTS, or the piped lines, each after its score: the one that best answers QUERY first."""
    given = list(texts) or piped_text().split("\n")
    indices = [index for index, text in enumerate(given) if texts or text.strip()]  # an empty line is no text
    if not indices:
        raise InputError("there is no text to rank: give some after the query, or pipe lines in")
    ranked = [given[index] for index in indices]
    if server:
        refuse_beside_server(loading, sent=["model"])
        scores = _scores_there(Client(server), query, ranked, truncate, loading["model"])
    else:
        scores = _scores_here(query, ranked, truncate, loading)
    best = sorted(scores, key=lambda place: (-scores[place], place))[:top_n]
    if as_json:
        print_json([{"index": indices[place], "score": scores[place], "text": ranked[place]} for place in best])
        return
    for place in best:
        print(printable(f"{scores[place]:.3f}\t{ranked[place]}"))
