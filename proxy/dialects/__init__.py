"""Chat Completions, Responses and Messages. A dialect only translates: wire to `Request`, reply events to wire."""
