"""The rule for an object's members, whatever their syntax. None may come twice, and no required one may be missing."""

from collections.abc import Callable

from parsers.schema.walk import Json, Schema
from parsers.writing.rules import Rules, either

_MAX_MOVABLE = 8

MemberKey = str | tuple[str, ...]
"""A declared key or, as a tuple, any key but these."""


def members_rule(
    rules: Rules, node: Json, member: Callable[[MemberKey, Schema], str], comma: str, orders: int, sort: bool = False
) -> str:
    """`member` gives the rule for one member, and `orders` is how many rules may be spent on free order.

    As many members as that pays for may come anywhere, with the required ones chosen first. The rest keep their order.
    Undeclared members come last, if the schema expressly allows them or declares none.
    """
    required, declared = dict.fromkeys(node.get("required", ())), node.get("properties", {})
    others = node.get("additionalProperties", True)
    properties = {key: value for key, value in declared.items() if value is not False}
    properties |= {key: others for key in required if key not in properties}
    keys = sorted(properties, key=str.lower) if sort else list(properties)
    written = {key: rules.rule(member(key, properties[key])) for key in keys}
    undeclared = []
    if others is not False and ("additionalProperties" in node or not declared):
        free = rules.rule(member((*declared, *required), others))
        undeclared.append(rules.rule(f"{free} ({comma} {free})*"))

    count = _movable_count(len(keys), orders)
    movable = sorted(keys, key=lambda key: key not in required)[:count]
    fixed = [key for key in keys if key not in movable]
    required_bits = sum(1 << bit for bit, key in enumerate(movable) if key in required)
    last_required = max((at for at, key in enumerate(fixed) if key in required), default=-1)

    # `rest` has the rule for the members after each state. A state is the set of movable members that have been
    # written, as bits, and the position among the fixed ones.
    rest: dict[tuple[int, int], str] = {}
    first = ""
    for done in reversed(range(2**count)):
        next_fixed: list[str] = []
        for at in reversed(range(len(fixed) + 1)):
            if at < len(fixed):
                skipping = [] if fixed[at] in required else next_fixed
                next_fixed = [rules.rule(either([f"{written[fixed[at]]} {rest[done, at + 1]}", *skipping]))]
            may_end = done & required_bits == required_bits and at > last_required
            unwritten = [(done | 1 << bit, key) for bit, key in enumerate(movable) if not done >> bit & 1]
            options = [*(f"{written[key]} {rest[after, at]}" for after, key in unwritten), *next_fixed]
            if may_end:
                options += undeclared
            optional = "?" if may_end else ""
            rest[done, at] = rules.rule(f"({comma} {either(options)}){optional}") if options else ""
            first = f"{either(options)}{optional}" if options else ""
    return rules.rule(first)


def _movable_count(members: int, orders: int) -> int:
    """How many members may come anywhere. Each subset of them needs a rule at each place among the others."""
    counts = range(1, min(members, _MAX_MOVABLE) + 1)
    return max((count for count in counts if 2**count * (members - count + 1) <= orders), default=0)
