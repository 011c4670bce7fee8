"""Chat Completions, Responses and Messages. A dialect only translates: JSON to `Request`, reply events to JSON.

Each dialect is a folder that has these five files:

    body.py           declares the fields of a request
    reader.py         translates them into a `Request`
    conversation.py   reads the messages
    tools.py          reads the list of tools and `tool_choice`; `tool_shapes.py`, in this folder, reads each tool
    writer.py         turns reply events into the dialect's stream, or into its one JSON reply

To add a request field, choose one of four treatments, and add the field to its dialect's table in docs/api.md.

    Honour it    Declare it in the dialect's `body.py`, or in `CommonFields` if it is the same in all three. Copy it to
                 a field of `Request` (proxy/request.py) in the dialect's `reader.py`, or to a field of `Sampling` in
                 `CommonFields.sampling`. Then act on it: a rule about calls is stated in `Policy`, enforced in
                 `PolicyFilter` (both in proxy/turns/) and checked for shadow mode in proxy/audit/checker.py. Test the
                 reading in tests/proxy/dialects/, and the effect in tests/proxy/turns/.
    Refuse it    Add it to the dialect's table in `refusals.py`, and do not declare it.
    Pass it on   The server gets it unchanged, through `Request.extra`. Chat does so with every field that is neither
                 declared nor refused. For Responses and Messages, list it in `server_fields.py`. If we must act on it
                 too, also declare it in proxy/extensions.py.
    Ignore it    Responses and Messages ignore every other field.
"""
