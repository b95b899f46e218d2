"""The grammar of an object's members in any order.

If the order were fixed, a model that wrote a later property first could never write an earlier one, and would leave it
out. So each property has a bit in the parameter of a parametric rule, which is set once the property is written.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .lark import Rules

BITS = 64  # of the parameter. Further properties are neither kept from repeating nor insisted on


class Member(NamedTuple):
    expression: str  # for its key and its value
    required: bool = False
    repeats: bool = False  # it stands for many keys


def in_any_order(rules: Rules, members: Sequence[Member], separator: str, required_in_order: bool) -> str:
    required = [member for member in members if member.required][:BITS]
    optional = [member for member in members if not member.required and not member.repeats]
    counted = [*required, *optional][:BITS]
    uncounted = [member for member in members if member not in counted]

    rest = rules.reserve()  # what may follow a member
    firsts = []
    laters = []
    for bit, member in enumerate(counted):
        condition = f"bit_clear({bit})"
        if required_in_order and member.required and bit > 0:
            condition = f"and({condition}, bit_set({bit - 1}))"
        else:
            firsts.append(f"{member.expression} {rest}::{1 << bit:#x}")
        laters.append(f"{separator} {member.expression} {rest}::set_bit({bit}) %if {condition}")
    for member in uncounted:
        firsts.append(f"{member.expression} {rest}::0x0")
        laters.append(f"{separator} {member.expression} {rest}::_")
    if not required:
        firsts.append('""')
    laters.append(f'"" %if is_ones([0:{len(required)}])' if required else '""')

    if members:
        rules.define(f"{rest}::_", "\n  | ".join(laters))
    return rules.rule(" | ".join(firsts))
