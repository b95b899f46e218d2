"""IFEval's 25 kinds of instruction, checked strictly, as defined by Zhou et al. 2023 (arXiv:2311.07911)."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

_ABBREVIATION = re.compile(r"\b(?:Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Inc|Ltd|vs|etc|e\.g|i\.e|[A-Z])\.")


def _compare(count: int, relation: str, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _count(pattern: str, text: str, flags: int = 0) -> int:
    return len(re.findall(pattern, text, flags))


def _in_language(text: str, language: str) -> bool:
    import langdetect

    langdetect.DetectorFactory.seed = 0
    try:
        return bool(langdetect.detect(text) == language)
    except langdetect.LangDetectException:
        return True  # no letters to judge by


def _sentences(text: str) -> int:
    return sum(bool(part.strip()) for part in re.split(r"""[.!?]+["')\]]*(?:\s+|$)""", _ABBREVIATION.sub("x", text)))


def _parts(text: str, divider: str) -> list[str]:
    """The text between dividers; nothing if any part but the first and the last is empty."""
    parts = [part.strip() for part in re.split(divider, text)]
    return list(filter(None, parts)) if all(parts[1:-1]) else []


def _paragraph_opens_with(text: str, given: Mapping[str, Any]) -> bool:
    paragraphs, nth = text.split("\n\n"), given["nth_paragraph"]
    count = sum(bool(paragraph.strip()) for paragraph in paragraphs)
    if count != given["num_paragraphs"] or nth > count or not paragraphs[nth - 1].strip():
        return False
    word = re.split(r"""[.,?!'"]""", paragraphs[nth - 1].split()[0].lstrip("'\""))[0]
    return bool(word.lower() == given["first_word"].lower())


def _has_postscript(text: str, marker: str) -> bool:
    spelled = {"P.P.S": r"p\.\s?p\.\s?s", "P.S.": r"p\.\s?s\."}.get(marker, re.escape(marker.lower()))
    return bool(re.search(spelled, text.lower()))


def _highlights(text: str) -> int:
    return sum(
        bool(inside.strip()) for mark in (r"\*", r"\*\*") for inside in re.findall(rf"{mark}([^\n*]*){mark}", text)
    )


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"^```(?:json|Json|JSON)?|```$", "", text.strip()))
    except (ValueError, RecursionError):
        return False
    return True


def _capital_words(text: str) -> int:
    return sum(word.isupper() for word in re.findall(r"\w+(?:[-./]\w+)*|'\w+", text))


CHECKS: dict[str, Callable[[str, Mapping[str, Any]], bool]] = {
    "keywords:existence": lambda t, k: all(word.lower() in t.lower() for word in k["keywords"]),
    "keywords:frequency": lambda t, k: _compare(
        t.lower().count(k["keyword"].strip().lower()), k["relation"], k["frequency"]
    ),
    "keywords:forbidden_words": lambda t, k: (
        not any(_count(rf"\b{re.escape(w)}\b", t, re.I) for w in k["forbidden_words"])
    ),
    "keywords:letter_frequency": lambda t, k: _compare(
        t.lower().count(k["letter"].lower()), k["let_relation"], k["let_frequency"]
    ),
    "language:response_language": lambda t, k: _in_language(t, k["language"]),
    "length_constraints:number_sentences": lambda t, k: _compare(_sentences(t), k["relation"], k["num_sentences"]),
    "length_constraints:number_paragraphs": lambda t, k: len(_parts(t, r"\*\*\*")) == k["num_paragraphs"],
    "length_constraints:number_words": lambda t, k: _compare(_count(r"\w+", t), k["relation"], k["num_words"]),
    "length_constraints:nth_paragraph_first_word": _paragraph_opens_with,
    "detectable_content:number_placeholders": lambda t, k: _count(r"\[.*?\]", t) >= k["num_placeholders"],
    "detectable_content:postscript": lambda t, k: _has_postscript(t, k["postscript_marker"]),
    "detectable_format:number_bullet_lists": lambda t, k: _count(r"^\s*(?:\*[^*]|-).*$", t, re.M) == k["num_bullets"],
    "detectable_format:constrained_response": lambda t, _: bool(re.search(r"My answer is (yes|no|maybe)\.", t)),
    "detectable_format:number_highlighted_sections": lambda t, k: _highlights(t) >= k["num_highlights"],
    "detectable_format:multiple_sections": lambda t, k: (
        _count(re.escape(k["section_spliter"].strip()) + r"\s?\d+", t) >= k["num_sections"]
    ),
    "detectable_format:json_format": lambda t, _: _is_json(t),
    "detectable_format:title": lambda t, _: any(title.strip("<> \t") for title in re.findall(r"<<[^\n]+>>", t)),
    "combination:two_responses": lambda t, _: len(parts := _parts(t, r"\*{6}")) == 2 and parts[0] != parts[1],
    "combination:repeat_prompt": lambda t, k: t.strip().lower().startswith(k["prompt_to_repeat"].strip().lower()),
    "startend:end_checker": lambda t, k: t.strip().strip('"').lower().endswith(k["end_phrase"].strip().lower()),
    "startend:quotation": lambda t, _: bool(re.fullmatch(r'".*"', t.strip(), re.S)),
    "change_case:capital_word_frequency": lambda t, k: _compare(
        _capital_words(t), k["capital_relation"], k["capital_frequency"]
    ),
    "change_case:english_capital": lambda t, _: t.isupper() and _in_language(t, "en"),
    "change_case:english_lowercase": lambda t, _: t.islower() and _in_language(t, "en"),
    "punctuation:no_comma": lambda t, _: "," not in t,
}


def follows(problem: Mapping[str, Any], reply: str) -> bool:
    checked = [
        CHECKS[kind](reply, given)
        for kind, given in zip(problem["instruction_id_list"], problem["kwargs"], strict=True)
    ]
    return bool(reply.strip()) and all(checked)
