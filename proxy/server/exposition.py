"""Joining the upstream's metrics to ours. One bad line fails a whole scrape, so only valid lines are passed on."""

import json
import re
from collections.abc import Iterator, Mapping

from proxy.terminal import visible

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
_LONGEST_LINE = 2**16
_SERVER_LABEL = "tokensieve_upstream"


def joined(theirs: bytes, ours: bytes) -> bytes:
    """Where both have a family, as when the upstream is another tokensieve, ours is kept."""
    taken = {_family(name.decode()) for name in _OUR_FAMILY.findall(ours)}
    return "".join(f"{line}\n" for line in _valid_lines(theirs.decode(errors="replace"), taken)).encode() + ours


def merged(pages: Mapping[str, bytes]) -> bytes:
    """Several servers' pages as one, each family in one place. The label `tokensieve_upstream` tells them apart."""
    descriptions: dict[str, dict[str, str]] = {}
    samples: dict[str, list[str]] = {}
    for server, page in pages.items():
        label, family = f"{_SERVER_LABEL}={json.dumps(visible(server), ensure_ascii=False)}", ""
        for line in _valid_lines(page.decode(errors="replace"), set()):
            if sample := _SAMPLE.fullmatch(line):
                name, labels = sample["name"], ",".join(filter(None, [label, (sample["labels"] or "").strip()]))
                family = family if family in (name, _family(name)) else name
                samples.setdefault(family, []).append(f"{name}{{{labels}}} {line[sample.start('value') :]}")
            else:
                _, kind, family = line.split()[:3]
                descriptions.setdefault(family, {}).setdefault(kind, line)
    lines = (line for name in samples for line in [*descriptions.get(name, {}).values(), *samples[name]])
    return "".join(f"{line}\n" for line in lines).encode()


def _valid_lines(page: str, taken: set[str]) -> Iterator[str]:
    """In Prometheus's text format. OpenMetrics has exemplars too, and times in seconds; both are left out."""
    is_open_metrics = page.rstrip().endswith("# EOF")
    described: set[tuple[str | None, ...]] = set()
    sampled: dict[str, bool] = {}
    for line in page.replace("\r\n", "\n").split("\n"):
        if len(line) > _LONGEST_LINE:
            continue
        if sample := _SAMPLE.fullmatch(line):
            if (name := sample["name"]) not in sampled:
                sampled[name] = _family(name) not in taken
            labels = _LABEL.findall(sample["labels"] or "")
            if sampled[name] and len(set(labels)) == len(labels) and "__name__" not in labels:
                is_plain = not (is_open_metrics or sample["fraction"] or sample["rest"])
                yield line if is_plain else line[: sample.end("value")]
        elif description := _DESCRIPTION.fullmatch(line):
            name = description[1] or description[2]
            # A family is described once, before its samples.
            if not (description.groups() in described or name in sampled or _family(name) in taken):
                described.add(description.groups())
                yield line


def _family(name: str) -> str:
    return _SUFFIX.sub("", name)
