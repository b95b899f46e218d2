"""A file of requests, ours or OpenAI's, as jobs."""

import difflib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ... import files
from ...errors import InputError
from ...media.medium import is_medium
from ...server.fields import OPENAI, RESPONSES
from ...settings import DEFAULT_MODEL, Constraints, Rules, Settings, pick
from ...smc.method import resolve
from .job import ANSWER_FIELDS, CHAT, Job, Json, digest

CLOSENESS = 0.85  # of an unknown name to a setting's, from which it counts as mistyped
_FILES = ("images", "audio")
_OWN = {*Settings.__annotations__, "system", "schema", "think", "ctx"}
_FOR_CHAT = _OWN | (OPENAI.names - {"check"})  # a file names no program, so that word is the user's own data
_DEMANDS = {*Constraints.__annotations__, *Rules.__annotations__}
# A word like one of these is more likely data than a typo.
_PLAIN_WORDS = {name for name in _DEMANDS if "_" not in name}
# Version 1 passed over these, so what it made of a line with any is no answer to it.
_NEW_SINCE_FIRST = (_FOR_CHAT - OPENAI.harmless - _OWN - {"prompt", "messages", "model"}) | _DEMANDS
_KNOWN = {
    CHAT: _FOR_CHAT,
    "/v1/completions": _FOR_CHAT - {"system", "think"},
    "/v1/responses": {*Settings.__annotations__, *RESPONSES.names} - {"check"},
    "/v1/embeddings": {"model", "input", "encoding_format", "dimensions", "truncate", "user"},
}


@dataclass
class Jobs:
    """Makes the jobs of one run."""

    shared: Json  # the command's settings, with its `system` and `schema`
    model: str | None
    draft: str | None
    ctx: int | None
    with_stats: bool
    check: str | None = None  # the command
    lora: list[str] | None = None
    seeing: Json = field(default_factory=dict)  # the loading options that change what a model makes of a picture
    folder: Path = Path()  # where a line's paths start
    set_up_of: Callable[[str], Json] = lambda _: {}  # a name's
    passed_over: dict[str, str] = field(default_factory=dict)  # notices, by their subject

    def of_lines(self, text: str, source: object) -> list[Job]:
        jobs = []
        for number, value in files.parse_json_lines(text, source):
            place = f"{source}, line {number},"
            row = {"prompt": value} if isinstance(value, str) else value
            if _asks_something(row):
                jobs.append(self._own(row, number, place))
            elif isinstance(row, dict) and isinstance(row.get("body"), dict):
                jobs.append(self._openai(row, number, place))
            else:
                raise InputError(
                    f'{place} needs a "prompt", "messages" or OpenAI\'s "body"; see --template for records'
                )
        return jobs

    def of_record(self, prompt: str, record: Json, number: int, paths: Sequence[Any] = (), place: str = "") -> Job:
        body = self._body(CHAT, {"messages": [{"role": "user", "content": prompt}]}, "")
        job = self._job("record", {"id": record.get("id", number), "record": record}, CHAT, body)
        return self._with_files(job, paths, place)

    def _with_files(self, job: Job, given: Sequence[Any], place: str) -> Job:
        """Each of `given` is a path, or a list of them. Only pictures and sounds are ever read."""
        names = [name for one in given if one for name in (one if isinstance(one, list) else [one])]
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{place} must name its pictures and sounds by their paths")
        paths = tuple(self.folder / os.path.expanduser(name) for name in names)
        for path in paths:
            if not is_medium(path):
                raise InputError(f"{place} names {path!s:.200}, which is no file of a picture or a sound")
        return replace(job, attached=paths, first_key=None) if paths else job

    def _job(self, style: Any, labels: Json, url: str, body: Json, first_key: str | None = None) -> Job:
        with_stats = self.with_stats or style == "own"
        if with_stats and "return_tokens" in _KNOWN[url]:
            body["return_tokens"] = True
        set_up = self.set_up_of(str(body.get("model") or self.model or DEFAULT_MODEL))
        variant: list[Any] = [self.lora, repr(sorted(set_up.items()))] if set_up or self.lora is not None else []
        if self.seeing:
            variant.append(self.seeing)
        return Job(
            style=style,
            labels=labels,
            url=url,
            body=body,
            models=[self.model, self.draft, *variant],
            with_stats=with_stats,
            check=self.check,
            first_key=None if variant else first_key,
        )

    def _openai(self, row: Json, number: int, place: str) -> Job:
        url = "/v1" + str(row.get("url", CHAT)).removeprefix("/v1")
        if url not in _KNOWN:
            raise InputError(f"{place} asks for {url:.80}, and the url must be one of {', '.join(_KNOWN)}")
        labels = {"id": row.get("custom_id", number), "custom_id": row.get("custom_id")}
        return self._job("openai", labels, url, self._body(url, row["body"], place))

    def _own(self, row: Json, number: int, place: str) -> Job:
        asked = {name: value for name, value in row.items() if name not in ("id", "prompt", *_FILES)}
        if row.get("messages") is None:
            asked["messages"] = [{"role": "user", "content": row["prompt"]}]
        if row.get("n") not in (None, 1):
            raise InputError(f"{place} asks for n replies, and a result holds one; repeat the line")
        if type(row.get("logprobs")) is int:  # our setting is a count, and OpenAI's a switch
            asked |= {"logprobs": True, "top_logprobs": row["logprobs"]}
        body = self._body(CHAT, asked, place)
        try:
            resolve(pick(Settings, body | {"logprobs": None}))
        except InputError as error:
            raise InputError(f"{place} is wrong: {error}") from None
        labels = {"id": row.get("id", number)}
        job = self._job("own", labels, CHAT, body, self._first_key(row, labels["id"], asked["messages"]))
        return self._with_files(job, [row.get(name) for name in _FILES], place)

    def _first_key(self, row: Json, line_id: Any, messages: Any) -> str | None:
        if row.keys() & _NEW_SINCE_FIRST or self.check:
            return None
        arguments = self.shared | pick(Settings, row) | {"messages": messages}
        arguments |= {name: row[name] for name in ("system", "schema", "think") if name in row}
        return digest([[self.model, self.draft], [line_id, arguments]])

    def _body(self, url: str, asked: Json, place: str) -> Json:
        """What the line says comes before what the command says, but for the model."""
        known = _KNOWN[url]
        for name in sorted(asked.keys() - known):
            self._pass_over(name, known, place)
        shared = {name: value for name, value in self.shared.items() if value is not None}
        useless = shared.keys() - known
        if self.check and "vote" not in known:
            useless.add("check")
        if useless:
            raise InputError(f"{place} is for {url}, to which --{min(useless).replace('_', '-')} does not apply")
        if asked.keys() & ANSWER_FIELDS:
            shared = {name: value for name, value in shared.items() if name not in ANSWER_FIELDS}
        if self.ctx and "ctx" in known:
            shared["ctx"] = self.ctx
        given = {name: value for name, value in asked.items() if name in known and name != "stream"}
        body = shared | {
            name: value for name, value in given.items() if value is not None or name in ("system", "think")
        }
        if self.model and body.pop("model", self.model) != self.model:
            self.passed_over.setdefault("model", f"{place} names another model; {self.model} answers, as -m says.")
        return body

    def _pass_over(self, name: str, known: set[str], place: str) -> None:
        """A mistyped setting is refused. Any other name may be the user's own data."""
        if name in self.passed_over:
            return
        settings = (known & (_OWN | OPENAI.honoured)) - {"prompt", "messages"} - _PLAIN_WORDS
        if close := difflib.get_close_matches(name.lower(), settings, n=1, cutoff=CLOSENESS):
            raise InputError(f"{place} has {name!r:.80}, which is no setting; did you mean {close[0]}?")
        self.passed_over[name] = f"{place} has {name!r:.80}, which is no setting, and is not used."


def _asks_something(row: Any) -> bool:
    return isinstance(row, dict) and (isinstance(row.get("prompt"), str) or isinstance(row.get("messages"), list))
