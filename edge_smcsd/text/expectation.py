"""What a request's schemas expect of its reply: the grammar that holds it, and the check at its end."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import InputError
from ..smc.node import Constraint
from .constraints.contract import Contract
from .constraints.grammar import CallOrAnswer, Grammar, Grammars
from .constraints.lark import literal
from .reasoning import AfterReasoning, ReasoningBlock
from .request import Turn
from .tools.formats import CallFormat
from .tools.grammar import calls_grammar, contract_of
from .tools.open_call import START, BeforeCall, Watch
from .tools.parse import JSON_MARKERS, ToolCall, Tools
from .tools.spellings import own_markers


@dataclass(frozen=True)
class Expectation:
    answer: Contract | None = None
    tools: Tools = field(default_factory=dict)

    def misfit(self, text: str, calls: Sequence[ToolCall]) -> str | None:
        """Of a reply that has come to its end: why it does not fit, if it does not."""
        for call in calls:
            with contextlib.suppress(InputError):  # under `auto`, a tool whose schema cannot be used is still offered
                if fault := contract_of(self.tools[call.name]).misfit(call.arguments):
                    return f"the call of {call.name} does not fit its schema: {fault}"
        fault = self.answer.misfit_of_text(text) if self.answer and not calls else None
        return f"the reply does not fit its schema: {fault}" if fault else None


def constraint_for(
    turn: Turn, answer: Contract | None, form: CallFormat, block: ReasoningBlock, within_block: bool, grammars: Grammars
) -> Constraint | None:
    """`within_block`: the reply opens with reasoning."""
    tools = turn.callable_tools
    if not turn.constrained:
        return BeforeCall(Watch(grammars, form, tools), "" if within_block else START) if tools else None

    lead = block.resuming if within_block else ""
    markers = [block.resuming, block.answering]
    calls = _calls(turn, form, lead, markers, grammars) if tools else None
    options = [calls] if calls else []
    if answer:
        options.append(grammars.compile(answer.grammar(lead + block.answering), markers, "schema"))
    elif turn.form and not turn.forced:
        # White space may open it only where the parser drops that.
        space = "SPACE?" if within_block or grammars.tokenizer.prefixes_space else ""
        lark = turn.form.grammar(literal(lead + block.answering) or space)
        options.append(grammars.compile(lark, markers, turn.form.field))
    constraint = options[0] if len(options) == 1 else CallOrAnswer(*options)
    if not within_block:
        return constraint

    exits: dict[bytes, Constraint] = {block.closing.encode(): constraint}
    for marker in map(str.encode, own_markers(form)):
        if calls and (begun := calls.after_text(marker)):
            exits[marker] = begun
    return AfterReasoning(exits, grammars.tokenizer)


def _calls(turn: Turn, form: CallFormat, lead: str, markers: list[str], grammars: Grammars) -> Grammar:
    def compiled(tools: Tools) -> Grammar:
        lark = calls_grammar(tools, form, turn.several_calls, lead)
        return grammars.compile(lark, [*markers, *form.markers, *JSON_MARKERS], "tools")

    tools = turn.callable_tools
    try:
        return compiled(tools)
    except InputError as error:
        failure = error
    # Which tool is at fault? Where no call is insisted on, that one may just take any arguments.
    usable = {}
    for name, parameters in tools.items():
        try:
            compiled({name: parameters})
            usable[name] = parameters
        except InputError as error:
            if turn.forced:
                raise InputError(f"tools: {name!r:.80}: {error}", "tools") from None
            usable[name] = {"additionalProperties": True}
    if turn.forced:
        raise failure
    return compiled(usable)
