"""Schemas as libraries write them, as a reply's and as a tool's in every format."""

import itertools
import json
import random
import re

import pydantic
import pytest
from check_schemas import as_reply, as_tool
from library_schemas import PYDANTIC, pydantic_groups
from reading import Asked

from edge_smcsd import InputError
from edge_smcsd.text.constraints.patterns import whole
from edge_smcsd.text.tools.bare import types_of
from edge_smcsd.text.tools.formats import FORMATS, GEMMA_4, LFM, PLAIN, QWEN

PASSES, TOLD, HELD = "is written, and passes", "is written, and the client is told", "cannot be written"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
NUMBER, STRING = {"type": "integer"}, {"type": "string"}
# A schema, a value that fits, one that no grammar allows, and one that only the last check finds.
CASES = [
    ({**STRING, "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "ab", "a..b@c.de"),
    ({"anyOf": [{"not": {}}, NUMBER]}, 1, [], None),
    ({**STRING, "format": "time", "pattern": r"^\d\d:\d\d$"}, "10:30", "10:30:00Z", None),
    ({**STRING, "format": "date", "pattern": r"^\d{4}-\d\d-\d\d$"}, "2024-02-29", "24-02-29", None),
    ({**STRING, "format": "uuid4"}, "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000", None),
    ({**STRING, "pattern": "^https?://", "maxLength": 2083}, "https://a.example/<b>", "ftp://a", None),
    ({**STRING, "pattern": r"\S"}, "two words", " ", None),
    ({**STRING, "pattern": r"^(\w)\1[\w-.]$"}, "aa-", "-a-", "ab."),
    ({"additionalProperties": NUMBER, "propertyNames": {"enum": ["apples", "pears"]}}, {"pears": 1, "apples": 2}, {"1": 1}, None),
    ({"type": "object", "additionalProperties": NUMBER, "propertyNames": {"pattern": "^x-"}}, {"x-a b": 1}, {"y": 1}, None),
    ({"type": "object", "patternProperties": {"^a": NUMBER, "b$": STRING}, "additionalProperties": False}, {"a": 1, "b": "x"}, {"c": 1}, {"a": "x"}),
    ({"items": NUMBER, "uniqueItems": True}, [2, 1], ["a"], [1, 1]),
    ({"items": NUMBER, "contains": {"const": 1}}, [2, 1], ["a"], [2]),
    ({"items": [NUMBER, STRING], "additionalItems": False}, [1, "a"], [1, "a", 2], None),
    ({**NUMBER, "not": {"const": 3}}, 4, 1.5, 3),
    ({**NUMBER, "minimum": 0, "exclusiveMinimum": True, "nullable": True}, None, 0, None),
    ({**NUMBER, "maximum": 2**63}, 2**60, 1.5, 2**64),
    ({"oneOf": [NUMBER, {"type": "number", "minimum": 2}]}, 1, 1.5, 3),
    ({"properties": {"a": NUMBER, "b": NUMBER}, "dependencies": {"a": ["b"]}}, {"b": 1, "a": 1}, {"a": "x"}, {"a": 1}),
    ({"properties": {"a": NUMBER}, "if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1, "b": 2}, {"a": "x"}, {"a": 1}),
    ({"allOf": [{"properties": {"a": NUMBER}}, {"properties": {"b": NUMBER}, "required": ["b"]}], "type": "object"}, {"b": 1, "a": 2}, {"a": 1}, None),
]  # fmt: skip


def uses(schema):
    return [as_reply(schema), *(as_tool(schema, form) for form in FORMATS)]


@pytest.mark.parametrize(("schema", "fitting", "held", "told"), CASES)
def test_what_fits_can_be_written_and_what_does_not_never_passes(schema, fitting, held, told):
    for use in uses({"type": "object", "properties": {"value": schema, "other": STRING}, "required": ["value"]}):
        assert use.outcome({"value": fitting}) == PASSES
        assert use.outcome({"value": held}) == HELD, use.write({"value": held})
        assert told is None or use.outcome({"value": told}) == TOLD


def test_pydantics_own_types_work():
    groups = pydantic_groups()
    assert len(groups) >= len(PYDANTIC) - 2  # those for e-mail need a further package
    for group in groups:
        (case,) = group["tests"]
        expected = HELD if group["description"] == "NaiveDatetime" else PASSES  # its schema asks for a zone
        assert {use.outcome(case["data"]) for use in uses(group["schema"])} == {expected}, group["description"]


@pytest.mark.parametrize("form", FORMATS)
def test_arguments_come_in_any_order_each_once_and_none_that_is_required_missing(form):
    inner = {"properties": dict.fromkeys("yx", NUMBER), "required": ["x"]}
    use = as_tool({"properties": {"path": NUMBER, "limit": NUMBER, "Offset": inner}, "required": ["path"]}, form)
    values = {"path": 1, "limit": 2, "Offset": {"x": 1, "y": 2}}
    for count in range(4):
        for names in itertools.permutations(values, count):
            assert use.outcome({name: values[name] for name in names}) == (PASSES if "path" in names else HELD)
    assert not use.grammar.after_text(use.write({"path": 1, "limit": 2}).replace("limit", "path").encode())


def test_a_replys_required_properties_keep_their_order_and_the_others_may_move():
    use = as_reply({"properties": dict.fromkeys(["why", "note", "answer"], NUMBER), "required": ["answer", "why"]})
    for names in itertools.permutations(["why", "note", "answer"]):
        in_order = names.index("why") < names.index("answer")
        assert use.outcome(dict.fromkeys(names, 1)) == (PASSES if in_order else HELD)


@pytest.mark.parametrize("form", [PLAIN, QWEN, GEMMA_4, LFM])
def test_an_object_may_have_more_properties_than_the_parameter_has_bits(form):
    names = [f"p{i}" for i in range(100)]
    for required in (names[90:], names):
        use = as_tool({"properties": dict.fromkeys(names, NUMBER), "required": required}, form)
        assert use.outcome(dict.fromkeys(names, 1)) == PASSES and use.outcome(dict.fromkeys(names[:99], 1)) != PASSES


def test_any_character_may_be_written_as_an_escape():
    value = {"text": "café 🦉", "more": 1}
    for required in ([], list(value)):
        schema = {"properties": {"text": STRING, "more": NUMBER}, "required": required}
        assert Asked(schema=schema).allows(json.dumps(value))
        asked = Asked(tools=[{"function": {"name": "f", "parameters": schema}}])
        assert asked.allows(json.dumps({"name": "f", "arguments": value}))


def test_a_whole_pattern_allows_what_the_search_finds_and_if_it_is_regular_no_more():
    rng = random.Random(0)

    def random_pattern(depth):
        def branch():
            items = [
                rng.choice(["a", "b+", "[ab]?", f"(?:{random_pattern(depth - 1)})" if depth else "c"]) for _ in range(2)
            ]
            return rng.choice(["", "^"] if depth else [""]) + "".join(items) + rng.choice(["", "$"] if depth else [""])

        return "|".join(branch() for _ in range(rng.randint(1, 2)))

    texts = ["".join(letters) for length in range(5) for letters in itertools.product("abc", repeat=length)]
    for pattern in [*(random_pattern(1) for _ in range(100)), "(^a|b$)", "(?i)^A$", "(^a$)|(^b$)"]:
        ours = whole(pattern).pattern
        assert all(bool(re.fullmatch(ours, text)) == bool(re.search(pattern, text)) for text in texts), pattern
    for pattern in ("^(?!a)..$", r"(a|b)\1", r"\bab", "(?<=a)b", "(^a)?b"):
        assert all(re.fullmatch(whole(pattern).pattern, text) for text in texts if re.search(pattern, text))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"enum": list(range(50_001))}, "enum at #/properties/a is over the limit of 50000"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "'a' is unsatisfiable"),
        ({"pattern": "("}, "pattern"),
        ({"$ref": "http://localhost/x.json"}, "only references within"),
    ],
)
def test_a_tool_whose_schema_cannot_be_used_is_named(schema, cause):
    parameters = {"properties": {"a": schema}, "required": ["a"]}
    tools = [{"function": {"name": "good"}}, {"function": {"name": "bad", "parameters": parameters}}]
    with pytest.raises(InputError, match=f"tools: 'bad': .*{cause}"):
        Asked(tools=tools, tool_choice="required")
    assert Asked(tools=tools, schema="json").allows('<tool_call>{"name": "bad", "arguments": {"a": 1}}</tool_call>')


def test_references_that_double_at_each_step_are_refused():
    doubling = {f"d{i}": {"not": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2}} for i in range(60)} | {"d60": {}}
    with pytest.raises(InputError, match="parts for one value"):
        Asked(schema={"$defs": doubling, "$ref": "#/$defs/d0"})


def test_a_bare_value_is_typed_although_its_references_lead_in_circles():
    circles = {"anyOf": [{"$ref": "#"}] * 1000, "properties": {"a": {"$ref": "#"}, "b": NUMBER}}
    assert (types_of(circles, "a"), types_of(circles, "b")) == (set(), {"integer"})


def test_a_call_that_does_not_fit_is_named():
    class Basket(pydantic.BaseModel):
        fruit: set[int]

    asked = Asked(tools=[{"function": {"name": "buy", "parameters": Basket.model_json_schema()}}])
    assert re.match(
        "the call of buy .* fruit: .*non-unique", asked.misfit('{"name": "buy", "arguments": {"fruit": [1, 1]}}')
    )
