"""Tests that what worked on the first release still does.

The files in 0.1.0/ come from that release, commit 947ed6a. Never edit them: users hold files like them.

| File | Holds |
|---|---|
| captures/ | Captures that 0.1.0 wrote in front of a scripted vLLM |
| stored-responses.json | Every key that it left in Valkey after a chain of three responses, by the API key "alice" |
| saved-sessions.json | Requests that send its `encrypted_content` and its thinking signature back |
| template.jinja | The chat template with which it made the prompts in those two files |
| documented.json, readme-example.txt | The names in its manual, and the Python example in its README |

These tests use only the command line and HTTP, so that no refactoring needs to change them.
"""
