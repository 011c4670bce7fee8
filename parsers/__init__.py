"""Parser sessions: a model's raw output in, reasoning, content and calls out.

This is the package's public face. The proxy imports only from here, which `make lint` checks. Behind it:

- `declaration` says what a format is. `formats/` declares the known ones, and `loading/` reads one from a file.
- `session` is where reading starts. It drives the readers in `reading/`, and returns `events`.
- `writing/` writes calls, call prefixes and grammars from the same declarations.
- `detection/` finds a model's format, and its template's traits, from rendered probes.
- `schema/` has what reading, writing and the proxy's validation need to know of JSON Schema.
"""

from parsers.declaration import Between, Format
from parsers.detection.detect import detect_format, detect_from_probes, fit_to_template
from parsers.detection.probes import (
    PROBE_ANSWER,
    PROBE_DESCRIPTION,
    PROBE_QUESTION,
    PROBE_THOUGHT,
    PROBE_TOOLS,
    PROBE_VARIABLES,
    PROBES,
    THINK_TAGS,
    MessageStyle,
    RenderedProbes,
    probe_template,
    tools_of_probe,
    with_reasoning,
)
from parsers.detection.template import TemplateRefusal
from parsers.detection.traits import TOOLLESS, TemplateTraits, traits_of
from parsers.events import (
    Arguments,
    Call,
    CallOpened,
    Content,
    Damaged,
    Event,
    IsLive,
    Note,
    Reasoning,
    collect,
    never_live,
)
from parsers.format_markers import markers_of
from parsers.formats import FORMATS
from parsers.leaks import LeakWatch
from parsers.loading.stored_json import dump_format, load_format
from parsers.loading.toml_file import named_format, to_toml
from parsers.markers import MarkerSet
from parsers.reading.prompt_end import Position, begun_call, position_after
from parsers.reading.recheck import recheck_call
from parsers.schema.special_keywords import LARK_KEYWORD, RUST_PATTERNS_KEYWORD, without_rare_formats
from parsers.schema.strict_syntax import standard_schema
from parsers.schema.types import JSON_TYPES
from parsers.schema.walk import SUBSCHEMA_KEYWORDS, nested_values, resolve_ref
from parsers.session import Session, Vocabulary, open_session
from parsers.tool_names import ChatTools
from parsers.writing.call_prefix import CallPrefix, force_call, is_whole_json
from parsers.writing.continuation import answer_opener, closed_reasoning, empty_answer, still_to_write
from parsers.writing.grammar import GrammarSpec, announces_calls, build_grammar
from parsers.writing.layout import (
    WrittenCall,
    answer_span,
    fill_holes,
    prompt_after_reasoning,
    prompt_in_answer,
    prompt_in_reasoning,
    reasoning_span,
    write_calls,
)
from parsers.writing.outline import build_outline
from parsers.writing.schemas import expressible_schema

__all__ = [
    "FORMATS",
    "JSON_TYPES",
    "LARK_KEYWORD",
    "PROBES",
    "PROBE_ANSWER",
    "PROBE_DESCRIPTION",
    "PROBE_QUESTION",
    "PROBE_THOUGHT",
    "PROBE_TOOLS",
    "PROBE_VARIABLES",
    "RUST_PATTERNS_KEYWORD",
    "SUBSCHEMA_KEYWORDS",
    "THINK_TAGS",
    "TOOLLESS",
    "Arguments",
    "Between",
    "Call",
    "CallOpened",
    "CallPrefix",
    "ChatTools",
    "Content",
    "Damaged",
    "Event",
    "Format",
    "GrammarSpec",
    "IsLive",
    "LeakWatch",
    "MarkerSet",
    "MessageStyle",
    "Note",
    "Position",
    "Reasoning",
    "RenderedProbes",
    "Session",
    "TemplateRefusal",
    "TemplateTraits",
    "Vocabulary",
    "WrittenCall",
    "announces_calls",
    "answer_opener",
    "answer_span",
    "begun_call",
    "build_grammar",
    "build_outline",
    "closed_reasoning",
    "collect",
    "detect_format",
    "detect_from_probes",
    "dump_format",
    "empty_answer",
    "expressible_schema",
    "fill_holes",
    "fit_to_template",
    "force_call",
    "is_whole_json",
    "load_format",
    "markers_of",
    "named_format",
    "nested_values",
    "never_live",
    "open_session",
    "position_after",
    "probe_template",
    "prompt_after_reasoning",
    "prompt_in_answer",
    "prompt_in_reasoning",
    "reasoning_span",
    "recheck_call",
    "resolve_ref",
    "standard_schema",
    "still_to_write",
    "to_toml",
    "tools_of_probe",
    "traits_of",
    "with_reasoning",
    "without_rare_formats",
    "write_calls",
]
