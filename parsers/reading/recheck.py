"""Applying our own repairs and checks to a call that a server has already parsed."""

from parsers.declaration import Format
from parsers.events import Damaged, Event, Note
from parsers.format_markers import markers_of
from parsers.markers import marker_set
from parsers.reading.bodies.arguments import read_arguments, unwrap_arguments
from parsers.reading.bodies.notations import JSON
from parsers.reading.pending import PendingCall
from parsers.reading.tape import Mismatch, Tape, read_finished
from parsers.tool_names import ChatTools, ToolNames


def recheck_call(name: str, arguments: str, format: Format, tools: ChatTools, cut_off: bool) -> list[Event]:
    if cut_off:
        return [Note("cut_off_call", dropped=True)]
    tape, markup = Tape(arguments.strip() or '""', finish="stop"), marker_set(*markers_of(format).texts)
    pending = PendingCall(ToolNames(tools))
    try:
        pending.take_name(name if name.isidentifier() else markup.whole.sub("", name.partition("<|")[0] or name))
        read_finished(read_arguments(tape, JSON, pending))
        if markup.whole.sub("", tape.text[tape.pos :]).strip("` \n"):
            raise Mismatch
        if not arguments.strip():
            pending.repairs.discard("quoting")
        unwrap_arguments(pending)
        return pending.events(0)
    except Mismatch:
        return [Damaged(f"{name} {arguments}", name=pending.name)]
