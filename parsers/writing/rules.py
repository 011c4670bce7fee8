"""Building a grammar, rule by rule, in the notation that Lark and GBNF share. A subclass for each has the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from parsers.schema.walk import Json
from parsers.writing.regex_tree import (
    ANY_TEXT,
    NOTHING,
    Alternation,
    Chars,
    Regex,
    Repeat,
    Series,
    in_quotes,
    without_marker,
)
from parsers.writing.scalars import numbers_of, strings_of

_SIGNS = {(0, 1): "?", (0, None): "*", (1, None): "+"}
# Anything longer gets a name, which keeps shared branches shared and parentheses shallow.
_MAX_INLINE_LENGTH = 72
_CHARACTERS_PER_STEP = 16


def either(options: Iterable[str]) -> str:
    """An expression for any one of the options."""
    return "(" + " | ".join(option.strip() or '""' for option in dict.fromkeys(options)) + ")"


class _TooLarge(Exception):
    """The rules have used up their allowance."""


@dataclass(frozen=True)
class Detail:
    """How closely a grammar follows a schema."""

    levels: int | None = None
    """Values nested deeper than this may be anything. With None, rules are recursive."""
    orders: int = 1
    """How many rules an object may spend on taking its members in any order."""


class Rules(ABC):
    """A grammar that is being built. Each method returns an expression, or the name of a rule that it has added."""

    details: tuple[Detail, ...]
    """The levels of detail to try, from the most faithful to the cheapest."""

    def __init__(self) -> None:
        self._allowance = math.inf
        """The characters of rules, or steps of work, that may yet be spent."""
        self._rules: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise _TooLarge

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        self._rules[name := f"r{len(self._rules)}"] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self.spend(len(body) + len(name))
        self._rules[name] = body.strip() or '""'
        return name

    def rule(self, body: str, kind: str = "r{}") -> str:
        """Name an expression, reusing the name that an equal one has. `kind` is the pattern for the name."""
        if (body, kind) not in self._names:
            self._names[body, kind] = self.define(kind.format(len(self._rules)), body).removesuffix("[lazy]")
        self.spend(1)
        return self._names[body, kind]

    def terminal(self, body: str) -> str:
        return self.rule(body, "T{}")

    def once(self, build: Callable[..., str], *arguments: object) -> str:
        """Call `build`, or reuse its result for equal arguments. Most strings and numbers of a schema are alike."""
        key = repr(arguments), build.__name__
        self.spend(len(key[0]) // _CHARACTERS_PER_STEP)
        if key not in self._names:
            self._names[key] = build(*arguments)
        return self._names[key]

    @contextmanager
    def within(self, allowance: int) -> Iterator[None]:
        """If the block spends more than `allowance`, it ends there without an error, and its rules are taken back."""
        self._allowance, rules, names = allowance, len(self._rules), len(self._names)
        try:
            yield
        except (_TooLarge, RecursionError):
            while len(self._rules) > rules:
                self._rules.popitem()
            while len(self._names) > names:
                self._names.popitem()
        finally:
            self._allowance = math.inf

    def regex(self, root: Regex) -> str:
        """A terminal for the regex, which must match at least one text."""

        @cache
        def written(node: Regex) -> str:
            self.spend(1)
            if isinstance(node, Chars):
                return self.quoted(_single_character(node)) or self.characters(node)
            if isinstance(node, Alternation):
                text = either(map(written, node.parts))
            elif isinstance(node, Series):
                runs = groupby(node.parts, lambda part: bool(_single_character(part)))
                words = (
                    self.quoted("".join(map(_single_character, run))) if plain else " ".join(map(written, run))
                    for plain, run in runs
                )
                text = " ".join(words) or '""'
            else:
                part, sign = written(node.part), _SIGNS.get((node.least, node.most))
                # llguidance's GBNF reader drops the parentheses between two repeats, so the inner one needs a name.
                part = f"({part})" if sign and not isinstance(node.part, Repeat) else self.terminal(part)
                text = part + (sign or f"{{{node.least},{'' if node.most is None else node.most}}}")
            return text if len(text) <= _MAX_INLINE_LENGTH else self.terminal(text)

        return self.terminal(written(root))

    def string(self, node: Json, quote: str, closer: str = "") -> str:
        """A string that fits `node`, in quotes and with escapes. It may not hold `closer`, which ends its value."""
        return self.regex(in_quotes(without_marker(strings_of(node), closer), quote))

    def free_of(self, node: Json, marker: str) -> str:
        """A string that fits `node`, with no escapes, and that does not run on past `marker`."""
        text = without_marker(strings_of(node), marker)
        return self.regex(without_marker(ANY_TEXT, marker) if text is NOTHING else text)

    def number(self, node: Json) -> str:
        without_references = {key: node[key] for key in node if "$ref" not in str(node[key])}
        return self.json(without_references) or self.regex(numbers_of(node))

    def json(self, schema: Json) -> str | None:
        """JSON that fits the schema, if the grammar's reader can compile that itself."""
        return None

    @abstractmethod
    def text(self, start: str) -> str:
        """The whole grammar."""

    @abstractmethod
    def quoted(self, text: str) -> str:
        """An expression for exactly this text."""

    @abstractmethod
    def characters(self, allowed: Chars) -> str:
        """An expression for one character of the set."""

    @abstractmethod
    def markup(self, text: str) -> str:
        """An expression for the format's own text, which may hold markers."""

    @abstractmethod
    def raw(self, node: Json, closer: str) -> str:
        """A string that fits `node`, with no escapes, then `closer`."""

    @abstractmethod
    def unclosed(self, node: Json, opener: str) -> str:
        """A string that fits `node`, with no escapes, which the next `opener` ends."""


def _single_character(node: Regex) -> str:
    """The only character that the node matches, or the empty string if it is no such node."""
    is_single = isinstance(node, Chars) and len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1]
    return chr(node.ranges[0][0]) if isinstance(node, Chars) and is_single else ""
