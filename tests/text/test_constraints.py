"""Choices, regular expressions, grammars, banned strings and budgets for reasoning."""

import random
import re

import pytest
from reading import END, Asked, Vocabulary
from toy import PROMPT, Bench, ToyModel, fits

from edge_smcsd import InputError
from edge_smcsd.smc.method import resolve
from edge_smcsd.smc.node import chain
from edge_smcsd.text.banning import BannedStrings
from edge_smcsd.text.constraints.forms import form_of

LIST = 'root ::= item ("," item)*\n# a comment\nitem ::= [a-c]+ | "\\u00e9"'
FORMS = [
    ({"choices": ["yes", "yes, but", 'say "é"']}, ["yes", "yes, but", 'say "é"'], ["ye", " yes", "no", ""]),
    ({"choices": "red, green,😀,"}, ["green", "😀"], ["red, green", ""]),
    ({"regex": r"^\d{2}/\w+$"}, ["12/é"], ["1/a", "12/", "12/a b"]),
    ({"regex": r"(?i) a|b\n"}, [" A", "b\n"], ["a", "b"]),
    ({"grammar": LIST}, ["ab,é", "c"], ["ab,", "d"]),
    ({"grammar": f'root ::= "{"ab " * 999}"'}, ["ab " * 999], []),
    ({"grammar": 'root ::= word "ing"\r\nword ::= [a-z]+\r\n'}, ["singing"], ["ing"]),
    (
        {"grammar": r'root ::= "\[" root "\]" | . [\u0041\-\U0001F600] "\x21\\u"'},
        ["[[\nA!\\u]]", "x😀!\\u"],
        ["xB!\\u"],
    ),
    ({"grammar": '%llguidance {}\nstart: answer "!"\nanswer: SPACE+ // why not\nSPACE: /[xy]/'}, ["xy!"], ["xy", " !"]),
]


def asked(template=None, request=None, **settings):
    settings = resolve(settings)
    demands = {"form": form_of(settings), "reasoning_budget": settings["reasoning_budget"], **(request or {})}
    return Asked(template, **demands) if template else Asked(**demands)


@pytest.mark.parametrize(("settings", "good", "bad"), FORMS)
def test_a_form_allows_its_texts_and_no_others(settings, good, bad):
    one = asked(**settings)
    assert [text for text in good + bad if one.allows(text)] == good
    assert [one.read(text)[1] for text in good] == good


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "(a"}, "the regex cannot be used"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": "root ::= " + "(" * 5000}, "neither GBNF"),
        ({"grammar": "start: start"}, "the grammar cannot be used"),
        ({"grammar": 'start: a\na: "x" ]'}, r"the grammar cannot be used: .*2\(8\)"),
        ({"grammar": "".join(f'r{i} ::= "a"\n' for i in range(1001))}, "over 1000 rules"),
        ({"regex": "a", "choices": ["a"]}, "choices or regex, not both"),
        ({"regex": "a", "request": {"schema": "json"}}, "a schema or regex, not both"),
        ({"choices": ["Ab"], "banned_strings": "a"}, "each of the choices"),
    ],
)
def test_a_form_that_cannot_be_used_is_refused_in_one_line(settings, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        asked(**settings)
    assert "\n" not in str(refusal.value) and refusal.value.field in settings


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", '{"a": [1.5, "\\u00e9", {}],\n "b": null}'),
        ("json_arr", '[\n1,\n"a"]'),
        ("arithmetic", "x+12= (y*3)\n"),
        ("list", "- one\n- two\n"),
        ("chess", "1. e4 e5\n2. Nf3 O-O+\n"),
        ("japanese", "ひらがな 漢字"),
        ("english", "Hello, world!"),
        ("c", "int f(int x){inx = 2;return x+1;}"),
    ],
)
def test_llama_cpps_own_grammars_work(llama_source, name, text):
    one = asked(grammar=(llama_source / f"grammars/{name}.gbnf").read_text("utf-8"))
    assert one.allows(text) and not one.allows("\x01" + text)


def test_a_form_waits_for_the_reasoning_and_leaves_room_for_a_call(templates):
    tools = [{"function": {"name": "look", "parameters": {"type": "object"}}}]
    one = asked(templates["Qwen-Qwen3-0.6B"], {"tools": tools}, choices=["yes"])
    call = 'Hm.</think>\n\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    assert one.allows("No?</think>\n\nyes") and one.allows(call) and not one.allows("No?</think>\n\nno")
    assert one.read("No?</think>\n\nyes") == ("No?", "yes", []) and one.read(call)[2]


@pytest.mark.parametrize("form", [{}, {"regex": "yes"}])
def test_reasoning_ends_when_its_budget_does_or_sooner(templates, form):
    qwen = asked(templates["Qwen-Qwen3-0.6B"], reasoning_budget=12, **form)
    opening = "" if form else "<think>"
    assert qwen.allows(f"{opening}{'x' * 12}</think>yes") and qwen.allows(f"{opening}x</think>\n\nyes")
    assert not qwen.allows(f"{opening}{'x' * 13}", whole=False) and not qwen.allows(f"{opening}{'x' * 12}{END}", False)
    harmony = asked(templates["openai-gpt-oss-120b"], reasoning_budget=3, **form)
    opening = "" if form else "<|channel|>analysis<|message|>"
    assert harmony.allows(f"{opening}abc<|end|><|start|>assistant<|channel|>final<|message|>yes")
    assert not harmony.allows(f"{opening}abc<|end|><|start|>assistant<|channel|>analysis", whole=False)


def test_a_budget_leaves_an_answer_alone_and_at_0_switches_reasoning_off(templates):
    assert asked(reasoning_budget=2).allows("An answer <think> of any length")
    assert asked(templates["Qwen-Qwen3-0.6B"], reasoning_budget=0).text.endswith("</think>\n\n")


class Pieces:
    def __init__(self, *pieces):
        self.pieces, self.size = [piece.encode() if isinstance(piece, str) else piece for piece in pieces], len(pieces)

    def piece(self, token):
        return self.pieces[token]

    def text(self, tokens):
        return b"".join(map(self.piece, tokens)).decode(errors="replace")


@pytest.mark.parametrize("seed", range(16))
def test_a_banned_string_is_never_committed_whatever_its_tokens_or_case(seed):
    rng, pieces = random.Random(seed), Pieces("a", "B", "ab", "b a", " ", "ß", b"\xc3", b"\x89", "S", "")
    banned = rng.sample(["AB", "bab", "a b", "éa", "sss", "b b", "aaaa", "ba ", "a"], 3)
    method = rng.choice([{"mode": "plain"}, {"draft_tokens": 5}, {"mode": "paper"}, {"lag": 3, "particles": 4}])
    bench, committed = Bench(ToyModel(seed, size=10), ToyModel(99, size=10)), []
    censor = BannedStrings(banned, pieces, silent=(), start=len(PROMPT))
    job = bench.one(censor=censor, max_tokens=50, deliver=lambda one: not committed.extend(one.committed), **method)
    assert [node.token for node in committed] == list(job.reply) and len(job.reply) == 50
    assert [one for one in banned if one.casefold() in pieces.text(job.reply).casefold()] == []


def test_the_ban_falls_on_the_first_token_and_speculation_changes_nothing():
    bench, pieces = Bench(), Pieces("a", "b", "c")
    p = bench.distribution(max_tokens=2)
    with_a = sum(chance for reply, chance in p.items() if reply[0] == 0)
    again = 1 + p[0, 1] / (1 - with_a)  # after "ab" it starts afresh, without the "a"
    expected = {reply: chance * (again if reply[0] else 1) for reply, chance in p.items() if reply != (0, 1)}
    censor = BannedStrings(["ab"], pieces, silent=(), start=len(PROMPT))
    for method in ({"mode": "plain"}, {"mode": "exact", "draft_tokens": 2}):
        assert fits(bench.many(1000, censor=censor, max_tokens=2, **method), expected)


def test_of_overlapping_matches_the_earliest_counts_and_a_beginning_is_held_back():
    vocabulary = Vocabulary("")
    censor = BannedStrings(["a test", "test", "TESTING", "x"], vocabulary, silent={256}, start=1)
    end = chain([0, *b"So a te", 256, *b"st, x"])
    assert [node.position for node in censor.offence(end.ancestor(6), end)] == list(range(4, 11))
    assert censor.cleared(end.ancestor(8)).position == 3 and censor.cleared(end.ancestor(3)).position == 3
    assert censor.tokens() == list(b"Xx")


def test_constraints_hold_on_a_real_engine_in_every_mode(gguf, load, mode):
    llm = load(gguf(), gguf(seed=1))
    for seed in range(3):
        asking = {"seed": seed, "max_tokens": 60, **mode}
        assert llm.chat("x", choices=["one", "two", "three"], banned_strings="WO", **asking).text in ("one", "three")
        assert re.fullmatch(r"([a-c]+|é)(,([a-c]+|é))*,?", llm.complete("x", grammar=LIST, **asking).text)
        text = llm.chat("x", regex="(tap(e|estry) |[ab]{3} ){4}", banned_strings=["Tapestry", "ab"], **asking).text
        assert re.fullmatch("((tape|bbb|bba|baa|aaa) ){4}", text)
    with pytest.raises(InputError, match="cannot go on without one of the banned_strings"):
        _ = llm.chat("x", regex="one two", banned_strings="two", **mode).text


def test_tokens_that_were_taken_back_are_not_counted_shown_or_scored(reciting, mode):
    llm = reciting("A ", "rich ", "tap", "estry", ".")
    asking = {"banned_strings": "TAPESTRY", "logprobs": 0, "temperature": 0, **mode}
    assert llm.chat("x", max_tokens=3, **asking).text == "A rich tap"
    reply = llm.chat("x", max_tokens=4, **asking)
    assert reply.text.startswith("A rich") and "tap" not in reply.text[:10]
    assert reply.stats.completion_tokens == len(reply.tokens) == len(reply.logprobs) <= 4


def test_a_budget_cuts_a_real_models_reasoning(reciting, mode):
    llm = reciting("<think>", "One, ", "two, ", "three.", "</think>", "Done.")
    reply = llm.chat("x", reasoning_budget=2, max_tokens=14, **mode)
    assert reply.reasoning == "One, two," and reply.text
    assert llm.complete("x", reasoning_budget=1, max_tokens=14, **mode).text.startswith("<think>One, </think>")
    assert llm.complete("<think>\n", reasoning_budget=0, max_tokens=14, **mode).text.startswith("</think>")
