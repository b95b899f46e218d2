"""IFEval's 25 kinds of instruction, checked strictly, as defined by Zhou et al. 2023 (arXiv:2311.07911)."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

Given = Mapping[str, Any]  # an instruction's arguments, under the data set's names
Check = Callable[[str, Given], bool]
CHECKS: dict[str, Check] = {}
_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Inc|Ltd|vs|etc|e\.g|i\.e|[A-Z])\.")
_SENTENCE_END = re.compile(r"""[.!?]+["')\]]*(?:\s+|$)""")
_POSTSCRIPTS = {"P.P.S": r"p\.\s?p\.\s?s", "P.S.": r"p\.\s?s\."}
_BULLET = r"^\s*(?:\*[^*]|-).*$"
_detecting = threading.Lock()  # langdetect loads its profiles at the first call, and each check has its own thread


def _checks(kind: str) -> Callable[[Check], Check]:
    return lambda check: CHECKS.setdefault(kind, check)


def _compare(count: int, relation: str, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _count(pattern: str, text: str, flags: int = 0) -> int:
    return len(re.findall(pattern, text, flags))


def _in_language(text: str, language: str) -> bool:
    import langdetect

    langdetect.DetectorFactory.seed = 0
    try:
        with _detecting:
            return bool(langdetect.detect(text) == language)
    except langdetect.LangDetectException:
        return True  # no letters to judge by


def _parts(text: str, divider: str) -> list[str]:
    """The text between dividers; nothing if any part but the first and the last is empty."""
    parts = [part.strip() for part in re.split(divider, text)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


@_checks("keywords:existence")
def _has_keywords(text: str, given: Given) -> bool:
    return all(word.lower() in text.lower() for word in given["keywords"])


@_checks("keywords:frequency")
def _keyword_count(text: str, given: Given) -> bool:
    count = text.lower().count(given["keyword"].strip().lower())
    return _compare(count, given["relation"], given["frequency"])


@_checks("keywords:forbidden_words")
def _avoids_words(text: str, given: Given) -> bool:
    return not any(re.search(rf"\b{re.escape(word)}\b", text, re.I) for word in given["forbidden_words"])


@_checks("keywords:letter_frequency")
def _letter_count(text: str, given: Given) -> bool:
    count = text.lower().count(given["letter"].lower())
    return _compare(count, given["let_relation"], given["let_frequency"])


@_checks("language:response_language")
def _language(text: str, given: Given) -> bool:
    return _in_language(text, given["language"])


@_checks("length_constraints:number_sentences")
def _sentence_count(text: str, given: Given) -> bool:
    sentences = [part for part in _SENTENCE_END.split(_ABBREVIATION.sub("x", text)) if part.strip()]
    return _compare(len(sentences), given["relation"], given["num_sentences"])


@_checks("length_constraints:number_paragraphs")
def _paragraph_count(text: str, given: Given) -> bool:
    return len(_parts(text, r"\*\*\*")) == given["num_paragraphs"]


@_checks("length_constraints:number_words")
def _word_count(text: str, given: Given) -> bool:
    return _compare(_count(r"\w+", text), given["relation"], given["num_words"])


@_checks("length_constraints:nth_paragraph_first_word")
def _paragraph_opens_with(text: str, given: Given) -> bool:
    paragraphs = text.split("\n\n")
    count = len([paragraph for paragraph in paragraphs if paragraph.strip()])
    nth = given["nth_paragraph"]
    if count != given["num_paragraphs"] or nth > count or not paragraphs[nth - 1].strip():
        return False
    first = paragraphs[nth - 1].split()[0].lstrip("'\"")
    word = re.split(r"""[.,?!'"]""", first)[0]
    return word.lower() == given["first_word"].lower()


@_checks("detectable_content:number_placeholders")
def _placeholder_count(text: str, given: Given) -> bool:
    return _count(r"\[.*?\]", text) >= given["num_placeholders"]


@_checks("detectable_content:postscript")
def _has_postscript(text: str, given: Given) -> bool:
    marker = given["postscript_marker"]
    pattern = _POSTSCRIPTS.get(marker, re.escape(marker.lower()))
    return bool(re.search(pattern, text.lower()))


@_checks("detectable_format:number_bullet_lists")
def _bullet_count(text: str, given: Given) -> bool:
    return _count(_BULLET, text, re.M) == given["num_bullets"]


@_checks("detectable_format:constrained_response")
def _is_a_set_answer(text: str, _: Given) -> bool:
    return bool(re.search(r"My answer is (yes|no|maybe)\.", text))


@_checks("detectable_format:number_highlighted_sections")
def _highlight_count(text: str, given: Given) -> bool:
    marked = [inside for mark in (r"\*", r"\*\*") for inside in re.findall(rf"{mark}([^\n*]*){mark}", text)]
    return len([inside for inside in marked if inside.strip()]) >= given["num_highlights"]


@_checks("detectable_format:multiple_sections")
def _section_count(text: str, given: Given) -> bool:
    heading = re.escape(given["section_spliter"].strip()) + r"\s?\d+"
    return _count(heading, text) >= given["num_sections"]


@_checks("detectable_format:json_format")
def _is_json(text: str, _: Given) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json|Json|JSON)?|```$", "", text.strip()))
    except (ValueError, RecursionError):
        return False
    return True


@_checks("detectable_format:title")
def _has_title(text: str, _: Given) -> bool:
    return any(title.strip("<> \t") for title in re.findall(r"<<[^\n]+>>", text))


@_checks("combination:two_responses")
def _has_two_responses(text: str, _: Given) -> bool:
    parts = _parts(text, r"\*{6}")
    return len(parts) == 2 and parts[0] != parts[1]


@_checks("combination:repeat_prompt")
def _repeats_prompt(text: str, given: Given) -> bool:
    return text.strip().lower().startswith(given["prompt_to_repeat"].strip().lower())


@_checks("startend:end_checker")
def _ends_with(text: str, given: Given) -> bool:
    return text.strip().strip('"').lower().endswith(given["end_phrase"].strip().lower())


@_checks("startend:quotation")
def _is_quoted(text: str, _: Given) -> bool:
    return bool(re.fullmatch(r'".*"', text.strip(), re.S))


@_checks("change_case:capital_word_frequency")
def _capital_word_count(text: str, given: Given) -> bool:
    capitals = [word for word in re.findall(r"\w+(?:[-./]\w+)*|'\w+", text) if word.isupper()]
    return _compare(len(capitals), given["capital_relation"], given["capital_frequency"])


@_checks("change_case:english_capital")
def _is_upper_case_english(text: str, _: Given) -> bool:
    return text.isupper() and _in_language(text, "en")


@_checks("change_case:english_lowercase")
def _is_lower_case_english(text: str, _: Given) -> bool:
    return text.islower() and _in_language(text, "en")


@_checks("punctuation:no_comma")
def _has_no_comma(text: str, _: Given) -> bool:
    return "," not in text


def _whole_words(text: str) -> str:
    """Without a last one that may yet grow."""
    return re.sub(r"\w+\Z", "", text)


def _may_open_with(text: str, opening: str) -> bool:
    begun = text.strip().lower()
    opening = opening.strip().lower()
    return begun.startswith(opening) or opening.startswith(begun)


# Whether a text's beginning leaves an instruction possible.
_PREFIXES: dict[str, Check] = {
    "punctuation:no_comma": _has_no_comma,
    "keywords:forbidden_words": lambda text, given: _avoids_words(_whole_words(text), given),
    "change_case:english_lowercase": lambda text, _: not any(map(str.isupper, text)),
    "change_case:english_capital": lambda text, _: not any(map(str.islower, text)),
    "combination:repeat_prompt": lambda text, given: _may_open_with(text, given["prompt_to_repeat"]),
    "startend:quotation": lambda text, _: _may_open_with(text, '"'),
    "detectable_format:number_bullet_lists": lambda text, given: _count(_BULLET, text, re.M) <= given["num_bullets"],
    "length_constraints:number_paragraphs": lambda text, given: text.count("***") <= given["num_paragraphs"] + 1,
}
_RELATIONS = ("relation", "let_relation", "capital_relation")


def _is_still_under(kind: str, text: str, given: Given) -> bool:
    return CHECKS[kind](_whole_words(text), given)


def prefix_checks(problem: Mapping[str, Any]) -> Iterator[tuple[Check, Given]]:
    """One for each instruction that the beginning of a reply can break."""
    for kind, given in zip(problem["instruction_id_list"], problem["kwargs"]):
        if kind in _PREFIXES:
            yield _PREFIXES[kind], given
        elif "less than" in map(given.get, _RELATIONS):
            yield partial(_is_still_under, kind), given


def may_yet_follow(problem: Mapping[str, Any], beginning: str) -> bool:
    return all(check(beginning, given) for check, given in prefix_checks(problem))


def follows(problem: Mapping[str, Any], reply: str) -> bool:
    """Every check runs, even on an empty reply, so that a malformed problem shows at once."""
    instructions = zip(problem["instruction_id_list"], problem["kwargs"], strict=True)
    checked = [CHECKS[kind](reply, given) for kind, given in instructions]
    return bool(reply.strip()) and all(checked)
