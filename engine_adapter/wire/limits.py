"""Limits that every hop must share, or one would refuse what the one before it passed on."""

MAX_HEADER_BYTES = 2**16
"""For one line. A signed token or a cookie can outgrow aiohttp's own 8 KB."""
MAX_EVENT_BYTES = 16 * 2**20
"""For one event of a stream, unless a setting says otherwise."""
