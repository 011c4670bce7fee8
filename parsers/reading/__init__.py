"""Reading a turn. Each reader is a generator over a `Tape`, and hands the smaller parts to the next one down.

- `turn_reader` sends text to reasoning or content, and asks `mentions` whether a marker is used or only mentioned.
  `message_reader` extends it for turns that are made of messages.
- `section_reader` reads consecutive calls with their wrapper, and skips the damaged ones.
- `call_reader` reads one call's opener and closer.
- `bodies/` reads the arguments.
"""
