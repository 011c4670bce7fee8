"""Joins the upstream's page of metrics to ours. One bad line fails a whole scrape, so only valid lines pass."""

import json
import re
from collections.abc import Iterator, Mapping

from proxy.terminal import visible

# The grammar of Prometheus's text format. The quantifiers are possessive, which keeps matching a long line quick.
_NAME = r"[a-zA-Z_:][\w:]*+"
_LABEL = re.compile(r'([a-zA-Z_]\w*+)[ \t]*+=[ \t]*+"(?:[^"\\]++|\\[\\"n])*+"', re.ASCII)
_NUMBER = r"(?:[+-]?(?:(?:\d++\.?+\d*+|\.\d++)(?:[eE][+-]?\d{1,3})?|(?i:inf(?:inity)?))|(?i:nan))"
_SAMPLE = re.compile(
    rf"[ \t]*+(?P<name>{_NAME})(?:[ \t]*+\{{(?P<labels>(?:[ \t]*+{_LABEL.pattern}[ \t]*+(?:,|(?=\}})))*+)[ \t]*+\}})?"
    rf"[ \t]++(?P<value>{_NUMBER})(?:[ \t]++-?\d{{1,18}}(?P<fraction>\.\d++)?)?(?P<rest>[ \t]*+(?:# .*)?)",
    re.ASCII,
)
_DESCRIPTION = re.compile(
    rf"# (?:HELP ({_NAME})(?: (?:[^\\]++|\\[\\n])*+)?|TYPE ({_NAME}) (?:counter|gauge|histogram|summary|untyped))",
    re.ASCII,
)
_OUR_FAMILY = re.compile(rb"^# TYPE (\S+)", re.MULTILINE)
_SUFFIX = re.compile(r"_(?:total|created|bucket|sum|count)$")
_MAX_LINE_CHARS = 2**16
_SERVER_LABEL = "tokensieve_upstream"


def join_pages(theirs: bytes, ours: bytes) -> bytes:
    """The upstream's page and then ours. If both have a family, as behind another tokensieve, ours is kept."""
    taken = {_family(name.decode()) for name in _OUR_FAMILY.findall(ours)}
    return "".join(f"{line}\n" for line in _valid_lines(theirs.decode(errors="replace"), taken)).encode() + ours


def merge_upstream_pages(pages: Mapping[str, bytes]) -> bytes:
    """Several servers' pages as one, each family in one place. The label `tokensieve_upstream` tells them apart."""
    descriptions: dict[str, dict[str, str]] = {}
    samples: dict[str, list[str]] = {}
    for server, page in pages.items():
        label, family = f"{_SERVER_LABEL}={json.dumps(visible(server), ensure_ascii=False)}", ""
        for line in _valid_lines(page.decode(errors="replace"), set()):
            if sample := _SAMPLE.fullmatch(line):
                name = sample["name"]
                labels = ",".join(filter(None, [label, (sample["labels"] or "").strip()]))
                if family not in (name, _family(name)):  # The sample is not of the family that was last described.
                    family = name
                samples.setdefault(family, []).append(f"{name}{{{labels}}} {line[sample.start('value') :]}")
            else:
                _, kind, family = line.split()[:3]
                descriptions.setdefault(family, {}).setdefault(kind, line)
    lines = (line for name in samples for line in [*descriptions.get(name, {}).values(), *samples[name]])
    return "".join(f"{line}\n" for line in lines).encode()


def _valid_lines(page: str, taken: set[str]) -> Iterator[str]:
    """The page's valid lines in Prometheus's text format, without the families in `taken`.

    A page in the OpenMetrics format may also have exemplars, and timestamps in seconds. Both are cut off.
    """
    is_open_metrics = page.rstrip().endswith("# EOF")
    described: set[tuple[str | None, ...]] = set()
    is_kept: dict[str, bool] = {}  # For each name that has had a sample.
    for line in page.replace("\r\n", "\n").split("\n"):
        if len(line) > _MAX_LINE_CHARS:
            continue
        if sample := _SAMPLE.fullmatch(line):
            if (name := sample["name"]) not in is_kept:
                is_kept[name] = _family(name) not in taken
            labels = _LABEL.findall(sample["labels"] or "")
            if is_kept[name] and len(set(labels)) == len(labels) and "__name__" not in labels:
                is_plain = not (is_open_metrics or sample["fraction"] or sample["rest"])
                yield line if is_plain else line[: sample.end("value")]
        elif description := _DESCRIPTION.fullmatch(line):
            name = description[1] or description[2]
            # A family is described once, before its samples.
            if not (description.groups() in described or name in is_kept or _family(name) in taken):
                described.add(description.groups())
                yield line


def _family(name: str) -> str:
    return _SUFFIX.sub("", name)
