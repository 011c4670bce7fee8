"""Holding a call that a server parsed to the same rules as one that we read ourselves."""

from parsers.declaration import Format
from parsers.events import Damaged, Event, Note
from parsers.lexicon import lexicon
from parsers.markers import markers
from parsers.reading.bodies.envelopes import read_arguments
from parsers.reading.bodies.values import JSON, ValueReader
from parsers.reading.draft import Draft, never_live
from parsers.reading.tape import Broken, Tape, at_once, discard
from parsers.toolbox import Toolbox, Tools


def recheck_call(name: str, arguments: str, format: Format, tools: Tools, cut_off: bool) -> list[Event]:
    if cut_off:
        return [Note("cut_off_call", dropped=True)]
    tape, markup = Tape(arguments.strip() or '""', finish="stop"), markers(*lexicon(format).texts)
    draft = Draft(Toolbox(tools), discard, never_live, bare=False, by_id=False)
    try:
        draft.take_name(name if name.isidentifier() else markup.whole.sub("", name.partition("<|")[0] or name))
        at_once(read_arguments(tape, ValueReader(tape, JSON, draft), draft))
        if markup.whole.sub("", tape.text[tape.pos :]).strip("` \n"):
            raise Broken
        if not arguments.strip():
            draft.repairs.discard("quoting")
        return draft.events(0)
    except Broken:
        return [Damaged(f"{name} {arguments}", name=draft.name)]
