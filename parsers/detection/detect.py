"""Choosing a model's format. If the template renders calls, the chosen format has read them back."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import reduce

from parsers.declaration import Between, Format, Section
from parsers.delimiter import delimiter
from parsers.detection import probes
from parsers.detection.derived_calls import derive_section
from parsers.detection.derived_spans import derive_answer, derive_label, derive_reasoning, end_of_turn
from parsers.detection.excerpts import role_header, turn
from parsers.detection.probes import NUMBER, RESULT, TEXT, RenderedProbes, probe_template
from parsers.detection.readback import reads_an_answer, reads_any_value, reads_probe_calls, writes_probe_call
from parsers.detection.tidying import with_tidy_values, without_empty_messages
from parsers.format_markers import markers_of
from parsers.formats import FORMATS
from parsers.formats.supplements import SUPPLEMENTS, Supplement
from parsers.loading.declaration_rules import check_rules
from parsers.markers import TAG

_FALLBACK = FORMATS["hermes"]
_BY_MODEL_TYPE = {"gpt_oss": "harmony", "deepseek_v32": "deepseek-dsml", "deepseek_v4": "deepseek-dsml"}


def detect_format(template: str) -> Format | None:
    """The format of a Jinja chat template: a declared one, else one derived from it, else None."""
    return detect_from_probes(probe_template(template, {})[1], clues=[template])


def detect_from_probes(
    rendered: RenderedProbes, clues: Collection[str] = (), model_type: str | None = None
) -> Format | None:
    """The format that the probes show, or None.

    `clues` are the template's text and the special tokens. They and `model_type` settle only what the probes cannot.
    """
    format = None
    evidence = "\n".join([*rendered.values(), *clues])
    rendered = without_empty_messages(rendered)
    supplements = [each for each in SUPPLEMENTS if all(clue in evidence for clue in each.clues)]
    if TEXT in turn(rendered, "call", RESULT):
        format = _from_calls(rendered)
        format = format and _with_borrowed_spellings(format)
    elif model_type in _BY_MODEL_TYPE:
        format = FORMATS[_BY_MODEL_TYPE[model_type]]
    elif probes.PROBE_DESCRIPTION in (asked := rendered.get("question", "") + rendered.get("system", "")):
        tokens = [token for each in supplements for token in each.tokens]
        format = _from_clues("\n".join([asked, *clues, *tokens]))
        format = format and _with_spans(format, rendered)
    elif "question" in rendered:
        format = _with_spans(_FALLBACK, rendered)
    return format and fit_to_template(reduce(_with_supplement, supplements, format), rendered)


def fit_to_template(format: Format, rendered: RenderedProbes) -> Format:
    """Put the template's own spelling of calls first, and add the markers with which it ends a turn."""
    if not format.calls:
        return format
    tidy = with_tidy_values(rendered)
    format = next((spelled for spelled in spellings(format) if writes_probe_call(spelled, tidy)), format)
    answer = format.answer or derive_answer(rendered, format.reasoning)
    found = [end for end in (end_of_turn(rendered, answer), _end_of_calls(format, rendered)) if end]
    ends = [end for end in (*format.ends, *filter(TAG.fullmatch, found)) if not _also_comes_mid_turn(end, format)]
    return replace(format, ends=tuple(dict.fromkeys(ends)))


def spellings(format: Format) -> Iterator[Format]:
    """The format once for each of its own spellings, with that spelling first."""
    for section in _with_own_spellings(format).calls:
        yield replace(format, calls=(section, *(other for other in format.calls if other is not section)))


def _with_own_spellings(format: Format) -> Format:
    return replace(format, calls=tuple(section for section in format.calls if not section.borrowed))


def _with_borrowed_spellings(format: Format) -> Format:
    declared = FORMATS.get(format.name, format).calls
    return replace(format, calls=(*format.calls, *(section for section in declared if section.borrowed)))


def _with_supplement(format: Format, supplement: Supplement) -> Format:
    openers = {section.call.opener.strip() for section in format.calls}
    return replace(
        format,
        calls=(*format.calls, *(section for section in supplement.calls if section.call.opener not in openers)),
        reasoning=tuple(dict.fromkeys([*supplement.reasoning, *format.reasoning])),
        answer=format.answer or supplement.answer,
        ends=(*format.ends, *supplement.ends),
    )


def _from_calls(rendered: RenderedProbes) -> Format | None:
    """Prefer a declared format that writes the template's calls exactly, then a derived one, then any reader."""
    formats = [_with_spans(_with_own_spellings(format), rendered) for format in FORMATS.values() if format.calls]
    tidy = with_tidy_values(rendered)
    readers = [format for format in formats if reads_probe_calls(format, tidy)]
    closest = readers[0] if readers else None
    for format in readers:
        exact = next((spelled.calls[0] for spelled in spellings(format) if writes_probe_call(spelled, tidy)), None)
        # One family may also read another's calls. If the markers are an earlier format's, the calls are too.
        is_borrowed = exact and format is not closest and _fingerprint(exact) == _fingerprint(readers[0].calls[0])
        if format.messages or (exact and not is_borrowed):
            return format
    return _derive_format(tidy, closest) or closest


def _derive_format(rendered: RenderedProbes, closest: Format | None) -> Format | None:
    """`closest` is a declared format, if any, that reads the template's calls but spells them differently."""
    usual = _with_spans(_FALLBACK, rendered)
    end = end_of_turn(rendered, usual.answer)
    try:
        if not (section := derive_section(rendered, (*usual.reasoning, *filter(None, [usual.answer])), end)):
            return None
        base = Format("derived", reasoning=usual.reasoning, ends=(end,) if end else ())
        if closest and _fingerprint(section):
            base = closest
            is_required = any(each.required and _fingerprint(each) == _fingerprint(section) for each in base.calls)
            section = replace(section, required=is_required)
        derived = replace(base, calls=(section, *base.calls), answer=usual.answer, label=usual.label)
        check_rules(derived)
        reads_calls = reads_probe_calls(derived, rendered, repairs={"quoting"}) and reads_any_value(derived, rendered)
        reads_back = reads_calls and reads_an_answer(derived, rendered)
    except ValueError:
        # What was derived is no valid declaration: it lacks a hole, or its envelope is not JSON.
        return None
    return derived if reads_back else None


def _with_spans(format: Format, rendered: RenderedProbes) -> Format:
    """Add whatever markers the template puts around reasoning and around an answer."""
    if format.messages or format.answer:
        return format
    declared = {_bare_markers(span): span for span in format.reasoning}
    found = [declared.get(_bare_markers(span), span) for span in derive_reasoning(rendered)]
    reasoning = tuple(dict.fromkeys([*found, *format.reasoning]))
    answer = derive_answer(rendered, reasoning)
    return replace(
        format, reasoning=reasoning, answer=answer, label="" if answer else derive_label(rendered, reasoning)
    )


def _bare_markers(span: Between) -> tuple[str, str]:
    return span.opener.strip(), span.closer.strip()


def _end_of_calls(format: Format, rendered: RenderedProbes) -> str | None:
    """The marker between the calls and the next role's header, for a turn of calls that ends in its own way."""
    after_the_call = turn(rendered, "call", RESULT).partition(str(NUMBER))[2]
    tags = [tag for tag in TAG.findall(after_the_call) if not any(tag in own for own in markers_of(format).markup)]
    header_tags = TAG.findall(role_header(rendered))
    return tags[0] if len(tags) > 1 and tags[0] not in header_tags and tags[1] in header_tags[1:2] else None


def _also_comes_mid_turn(end: str, format: Format) -> bool:
    """Whether this end of a past message also comes in the middle of a turn, which stopping there would cut short."""
    mid_turn_markers = [span.closer for span in format.reasoning] + [section.call.opener for section in format.calls]
    return any(end in marker for marker in mid_turn_markers) or (
        format.messages is not None and end == format.messages.end
    )


def _from_clues(evidence: str) -> Format | None:
    """The spelling with the most markers, among those whose markers all occur in `evidence`."""

    def weight(format: Format) -> int:
        found = _fingerprint(format.calls[0])
        return len(found) if all(marker in evidence for marker in found) else 0

    best = max((spelled for format in FORMATS.values() for spelled in spellings(format)), key=weight)
    return best if weight(best) else None


def _fingerprint(section: Section) -> set[str]:
    """The markers that open a section, a call and a parameter in this spelling."""
    call = section.call
    declared = (section.opener, call.opener, getattr(call.body, "opener", ""))
    return {marker for text in declared for marker in delimiter(text).tags or [delimiter(text).trigger]} - {""}
