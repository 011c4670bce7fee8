"""The only ways in which the prompt that the engine gets through us may differ from the direct one."""


def rewritten(body):
    """The request that, sent directly, has the prompt that `body` may have through us."""
    body = dict(body)
    # `none` leaves the tools out. Any other choice keeps them all, where SGLang would keep only a named one.
    if body.pop("tool_choice", None) == "none":
        del body["tools"]
    if "tools" in body:
        body["tools"] = [tool | {"function": _without_strict(tool["function"])} for tool in body["tools"]]
    return body


def _without_strict(function):
    return {key: value for key, value in function.items() if key != "strict"}
