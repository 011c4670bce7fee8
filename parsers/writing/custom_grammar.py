"""Reading a custom tool's Lark grammar as a regular expression, so that it can be put in any format's quotes.

Recursion is unrolled to a fixed depth, below which any text is allowed. The tool's input is matched against the real
grammar afterwards.
"""

import json
import re
from functools import cache, lru_cache

from parsers.writing.patterns import read_pattern
from parsers.writing.regex_tree import (
    ANY_CHARACTER,
    EMPTY,
    Alternation,
    Chars,
    Regex,
    Repeat,
    Series,
    alternation,
    repeat,
    rewrite,
    series,
    shortest_length,
)

_MAX_GRAMMAR_LENGTH = 32 * 1024
_MAX_RECURSION_DEPTH = 8
_MAX_REQUIRED_LENGTH = 10_000
_TOKEN = re.compile(
    r"""[ \t\r]+ | (?://|\#).* | ( "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\\n])+/[is]* | %?\w+ | -> | \.\. | (?s:.) )""",
    re.VERBOSE,
)
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_FLOAT = r"\d+[eE][+-]?\d+|(\d+\.\d*|\.\d+)([eE][+-]?\d+)?"
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": r"\d+\.\d*|\.\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": rf"[+-]?({_FLOAT})",
    "NUMBER": rf"\d+|{_FLOAT}",
    "SIGNED_NUMBER": rf"[+-]?(\d+|{_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
}
"""The terminals that `%import common` offers."""


@lru_cache(maxsize=16)
def read_lark(definition: str) -> Regex:
    """Raises ValueError for a grammar that is malformed, too large, or beyond this reader."""
    if len(definition) > _MAX_GRAMMAR_LENGTH:
        raise ValueError("the grammar is too long")
    try:
        reader = _LarkReader(definition)
        return _unroll(reader.rules, {placeholder: name for name, placeholder in reader.references.items()})
    except (LookupError, RecursionError) as error:
        raise ValueError(f"the grammar cannot be read: {error!r}") from None


class _LarkReader:
    """Parses a Lark grammar into one regex for each rule, with placeholders where rules refer to each other."""

    def __init__(self, definition: str) -> None:
        self._tokens = [token for token in reversed(_TOKEN.findall(definition + "\n")) if token]
        self.rules: dict[str, Regex] = {}
        self.references: dict[str, Regex] = {}
        """The placeholder for each name. Nodes are compared by identity, so each is distinct."""
        self._ignored: list[Regex] = []
        self._gap = self._reference("%ignore")
        self._in_rule = False
        while self._tokens:
            if not self._take("\n"):
                self._statement()
        self.rules["%ignore"] = repeat(alternation(*self._ignored))

    def _statement(self) -> None:
        self._in_rule = False
        if self._take("%ignore"):
            self._ignored.append(self._alternation())
        elif self._take("%import"):
            self._import()
        else:
            self._take("?", "!")
            name = self._tokens.pop()
            self._expect(":")
            self._in_rule = not name.isupper()
            self.rules[name] = _as_loops(self._alternation(), self._reference(name))
        self._expect("\n")

    def _import(self) -> None:
        self._expect("common")
        while self._take(".", "(", ","):
            name = self._tokens.pop()
            self.rules[self._tokens.pop() if self._take("->") else name] = read_pattern(_COMMON[name])
        self._take(")")

    def _alternation(self) -> Regex:
        options = [self._series()]
        while self._next_option():
            options.append(self._series())
        return alternation(*options)

    def _next_option(self) -> bool:
        while self._tokens[-2:] in (["\n", "\n"], ["|", "\n"]):
            self._tokens.pop()
        return bool(self._take("|"))

    def _series(self) -> Regex:
        parts = []
        while self._tokens[-1] not in ("\n", "|", ")", "]", "->"):
            parts.append(self._with_repeat_sign(self._atom()))
        if self._take("->"):
            self._tokens.pop()
        return series(*parts)

    def _with_repeat_sign(self, part: Regex) -> Regex:
        if sign := self._take(*_REPEATS):
            return repeat(part, *_REPEATS[sign])
        if not (sign := self._take("~", "{")):
            return part
        least = int(self._tokens.pop())
        most: int | None = least
        if self._take("..", ","):
            most = None if self._tokens[-1] == "}" else int(self._tokens.pop())
        self._take("}")
        return repeat(part, least, None if most is None else max(least, most))

    def _atom(self) -> Regex:
        token = self._tokens.pop()
        if token in ("(", "["):
            inside = self._alternation()
            self._expect(")" if token == "(" else "]")
            return inside if token == "(" else repeat(inside, 0, 1)
        if token.isidentifier():
            atom = self._reference(token)
        elif token[0] == "/":
            pattern, _, flags = token[1:].rpartition("/")
            atom = read_pattern(f"(?{flags}:{pattern})")
        elif self._take(".."):
            atom = read_pattern(f"[{_literal_as_pattern(token)}-{_literal_as_pattern(self._tokens.pop())}]")
        else:
            flags = "i" if token.endswith("i") else ""
            atom = read_pattern(f"(?{flags}:{_literal_as_pattern(token.removesuffix('i'))})")
        is_terminal = token.isupper() or not token.isidentifier()
        return series(atom, self._gap) if self._in_rule and is_terminal else atom

    def _reference(self, name: str) -> Regex:
        return self.references.setdefault(name, Chars(ANY_CHARACTER.ranges))

    def _take(self, *wanted: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in wanted else ""

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise ValueError(f"the grammar lacks a {token!r}")


def _literal_as_pattern(string: str) -> str:
    if not string.startswith('"'):
        raise ValueError(f"the grammar has a stray {string!r}")
    return re.escape(str(json.loads(string, strict=False)))


def _as_loops(body: Regex, itself: Regex) -> Regex:
    """Rewrite a rule that begins or ends with itself as a loop, which need not be unrolled."""
    before, middle, after = [], [], []
    for option in body.parts if isinstance(body, Alternation) else [body]:
        parts = option.parts if isinstance(option, Series) and option is not EMPTY else (option,)
        if parts[0] is itself:
            after.append(series(*parts[1:]))
        elif parts[-1] is itself:
            before.append(series(*parts[:-1]))
        else:
            middle.append(option)
    return series(repeat(alternation(*before)), alternation(*middle), repeat(alternation(*after)))


def _unroll(rules: dict[str, Regex], names: dict[Regex, str]) -> Regex:
    """Replace the placeholders with their rules, beginning at `start`."""
    bottom = repeat(ANY_CHARACTER)
    unfinished: set[tuple[str, int]] = set()

    @cache
    def expanded(name: str, depth: int) -> Regex:
        if (name, depth) in unfinished:
            return expanded(name, depth + 1)
        if depth == _MAX_RECURSION_DEPTH:
            return bottom
        unfinished.add((name, depth))
        rule = rewrite(rules[name], lambda node: expanded(names[node], depth) if node in names else None)
        unfinished.remove((name, depth))
        if depth == 0 and opens_at_bottom(rule):
            raise ValueError("the grammar is left-recursive through several rules")
        return rule

    @cache
    def opens_at_bottom(node: Regex) -> bool:
        """Whether the text can begin with the any-text that stands below the deepest recursion."""
        if node is bottom or isinstance(node, Chars):
            return node is bottom
        for part in [node.part] if isinstance(node, Repeat) else node.parts:
            if opens_at_bottom(part):
                return True
            if isinstance(node, Series) and not part.nullable:
                break
        return False

    text = expanded("start", 0)
    if shortest_length(text) > _MAX_REQUIRED_LENGTH:
        raise ValueError("no model could write so much")
    return text
