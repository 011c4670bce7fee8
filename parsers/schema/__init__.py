"""JSON Schema: walking it, tidying it, and the types that it allows. Nothing here knows a format or a grammar."""
