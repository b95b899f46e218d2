"""One line's request, and the result that its answer makes."""

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...api.selection import Selection
from ...media.medium import from_file
from ...server.fields import OTHER_NAMES
from ...settings import FORMS
from ...text.media import with_images

VERSION = 2  # of a result. Those of version 1 do not say so
CHAT = "/v1/chat/completions"
SCHEMA_FIELDS = ("schema", "response_format", "json_schema", "guided_json", "structured_outputs")
_FORM_FIELDS = (*FORMS, *(theirs for theirs, ours in OTHER_NAMES.items() if ours in FORMS))
ANSWER_FIELDS = {*SCHEMA_FIELDS, *_FORM_FIELDS}  # each gives an answer its one form
_CUT = "the reply was cut; raise --max-tokens or --ctx"
Json = dict[str, Any]


def digest(value: Any) -> str:
    """It is stored, so it must stay the same in every version."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Answer(NamedTuple):
    status: int
    body: Json


@dataclass(frozen=True, kw_only=True)
class Job:
    style: Literal["own", "openai", "record"]
    labels: Json  # what its result opens with: the id, and whatever else is only passed through
    url: str
    body: Json
    models: list[Any]  # as the command named them, and then any adapters and set-up
    with_stats: bool
    check: str | None = None  # the command
    first_key: str | None = None  # as version 1 made it
    attached: tuple[Path, ...] = ()  # pictures and sounds, for the user's last message

    @property
    def id(self) -> Any:
        return self.labels["id"]

    @functools.cached_property
    def key(self) -> str:
        """Ties a result to what was asked, wherever its line has moved. A larger context changes no whole reply."""
        asked = {name: value for name, value in self.body.items() if name != "ctx"}
        checks = [self.check] if self.check else []
        media = [from_file(path).digest for path in self.attached]
        return digest([self.models, self.style, self.url, asked, self.with_stats, *checks, *media])

    def body_to_send(self) -> Json:
        """Files are read only now, so that a batch of many never holds them all."""
        if not self.attached:
            return self.body
        return {
            **self.body,
            "messages": with_images(self.body["messages"], [from_file(path).as_base64 for path in self.attached]),
        }

    def result(self, answer: Answer) -> Json:
        outcome = self._in_openai_form(answer) if self.style == "openai" else self._in_own_form(answer)
        return {**self.labels, "key": self.key, "version": VERSION, **outcome}

    def _in_own_form(self, answer: Answer) -> Json:
        if error := answer.body.get("error"):
            text = {"text": error["failed_generation"]} if "failed_generation" in error else {}
            return {"error": error["message"], **text}
        choice = answer.body["choices"][0]
        message = choice["message"]
        outcome = {"text": message["content"] or ""}
        if self.style == "own" or "reasoning_content" in message:
            outcome["reasoning"] = message.get("reasoning_content", "")
        if "tool_calls" in message:
            outcome["tool_calls"] = message["tool_calls"]
        if choice["logprobs"]:
            outcome["logprobs"] = choice["logprobs"]["content"]
        outcome["finish_reason"] = choice["finish_reason"]
        if self.with_stats:
            outcome |= {"tokens": choice["tokens"], "stats": answer.body["stats"]}
        selection = Selection.found_in(answer.body)
        return outcome | (selection.as_json() if selection else {}) | self._against_demands(answer.body)

    def _in_openai_form(self, answer: Answer) -> Json:
        body = {name: value for name, value in answer.body.items() if name != "stats" or self.with_stats}
        response = {"status_code": answer.status, "request_id": body.get("id"), "body": body}
        if error := body.get("error"):
            return {"response": response, "error": {"code": error["code"], "message": error["message"]}}
        outcome = self._against_demands(body)
        if "error" in outcome:
            code = "json_validate_failed" if body.get("passed", True) else "check_failed"
            outcome["error"] = {"code": code, "message": outcome["error"]}
        return {"response": response, "error": None, **outcome}

    def _against_demands(self, body: Json) -> Json:
        """An error if the reply is not what was asked for, and otherwise any parsed answer."""
        selection = Selection.found_in(body)
        if selection and selection.failure:
            return {"error": selection.failure}
        if _was_cut(body) and any(map(self.body.get, _FORM_FIELDS)):
            return {"error": f"the answer is unfinished: {_CUT}"}
        return self._under_schema(body)

    def _under_schema(self, body: Json) -> Json:
        """The parsed answer, or why there is none."""
        if "misfit" in body:
            return {"error": body["misfit"]}
        text = self._answer_in_json(body)
        if text is None:
            return {}
        if _was_cut(body):
            return {"error": f"the JSON is unfinished: {_CUT}"}
        return {"parsed": json.loads(text)}

    def _answer_in_json(self, body: Json) -> str | None:
        """None if no schema was asked for, or the reply calls a tool."""
        if "output" in body:  # of Responses
            items = {item["type"]: item for item in body["output"]}
            is_json = body.get("text", {}).get("format", {}).get("type", "text") != "text"
            return items["message"]["content"][0]["text"] if is_json and "message" in items else None
        if "choices" not in body or body["choices"][0]["finish_reason"] == "tool_calls":
            return None
        if not any(_asks_for_json(name, self.body.get(name)) for name in SCHEMA_FIELDS):
            return None
        choice = body["choices"][0]
        return str(choice["text"] if "text" in choice else choice["message"]["content"])


def _was_cut(body: Json) -> bool:
    return body.get("status") == "incomplete" or body.get("choices", [{}])[0].get("finish_reason") == "length"


def _asks_for_json(field: str, value: Any) -> bool:
    if field == "response_format":
        return bool(value) and value.get("type", "text") != "text"
    if field == "structured_outputs":
        return bool(value) and (value.get("json") is not None or bool(value.get("json_object")))
    return value is not None
