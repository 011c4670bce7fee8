"""Whether a reply's calls are right, by the leaderboard's rules for matching them.

Every expected call must be made once, in any order, and no other. A call needs its required arguments, and no
undeclared one. Each value must have the declared type, and equal one of those accepted. Lists keep their order,
objects do not, and strings are compared without case, spaces or light punctuation.
"""

import json

import jsonschema

OMITTED = ""
"""Among the accepted values, this means that the member may be left out."""
PYTHON_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}
PLAIN_SPELLING = str.maketrans("'", '"', " ,./-_*^")


def calls_in(message):
    """Pairs of name and arguments. Arguments that are not JSON are None."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return [(function["name"], _parsed(function["arguments"])) for function in functions]


def is_right(case, calls):
    unmatched = list(calls)
    for name, accepted in case.expected:
        schema = case.functions[name]["parameters"]
        fitting = [at for at, call in enumerate(unmatched) if call[0] == name and _call_fits(call[1], accepted, schema)]
        if not fitting:
            return False
        del unmatched[fitting[0]]
    return not unmatched


def breaks_schema(case, calls):
    """A call to a tool that was not offered is wrong, but has no schema to break."""
    return any(
        not jsonschema.Draft202012Validator(case.functions[name]["parameters"]).is_valid(arguments)
        for name, arguments in calls
        if name in case.functions
    )


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def _call_fits(arguments, accepted, schema):
    declared = schema["properties"]
    return (
        _has_members(arguments, accepted)
        and set(schema["required"]) <= arguments.keys() <= declared.keys()
        and all(_argument_fits(value, accepted[name], declared[name]) for name, value in arguments.items())
    )


def _argument_fits(value, options, schema):
    # A whole number may stand for a float, but only as an argument of its own.
    if schema["type"] == "number" and type(value) is int:
        value = float(value)
    return any(_has_type(value, option, schema) and _equals(value, option) for option in options)


def _has_type(value, option, schema):
    """An accepted value may itself be of another type, such as a variable's name. That type is then right too."""
    if type(value) is list and type(option) is list and "items" in schema:
        return all(type(item) in (PYTHON_TYPES[schema["items"]["type"]], *map(type, option)) for item in value)
    return type(value) is PYTHON_TYPES[schema["type"]] or (option != OMITTED and type(value) is type(option))


def _equals(value, option):
    if isinstance(value, str) and isinstance(option, str):
        return value.translate(PLAIN_SPELLING).lower() == option.translate(PLAIN_SPELLING).lower()
    if isinstance(value, list) and (isinstance(option, list) or option == OMITTED):
        return len(value) == len(option) and all(map(_equals, value, option))
    if isinstance(option, dict) and all(isinstance(options, list) for options in option.values()):
        return _has_members(value, option) and all(any(_equals(value[k], each) for each in option[k]) for k in value)
    return value == option


def _has_members(value, accepted):
    needed = {name for name, options in accepted.items() if OMITTED not in options}
    return isinstance(value, dict) and needed <= value.keys() <= accepted.keys()
