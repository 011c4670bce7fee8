"""The rule for an object's members, whatever their syntax. None may come twice, and no required one may be missing."""

from collections.abc import Callable

from parsers.schema.walk import Json, Schema
from parsers.writing.rules import Rules, either

MemberKey = str | tuple[str, ...]
"""A declared key, or else any key but these."""


def members_rule(
    rules: Rules, node: Json, member: Callable[[MemberKey, Schema], str], comma: str, orders: int, sort: bool = False
) -> str:
    """As many members as `orders` pays for may come anywhere, the required ones first. The rest keep their order.

    Undeclared ones come last, if they are invited or if none is declared.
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

    count = max(each for each in range(min(len(keys), 8) + 1) if not each or 2**each * (len(keys) - each + 1) <= orders)
    movable = sorted(keys, key=lambda key: key not in required)[:count]
    fixed = [key for key in keys if key not in movable]
    required_bits = sum(1 << bit for bit, key in enumerate(movable) if key in required)
    last_required = max((at for at, key in enumerate(fixed) if key in required), default=-1)

    # A state is the movable members that are written, as bits, and the place among the fixed ones.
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
            options += undeclared * may_end
            rest[done, at] = rules.rule(f"({comma} {either(options)}){'?' * may_end}") if options else ""
            first = f"{either(options)}{'?' * may_end}" if options else ""
    return rules.rule(first)
