"""Reading the entries of a server's `/v1/models`, among which may be aliases and LoRA adapters."""

from engine_adapter.json_text import Json


def parent_of(entry: Json, entries: list[Json]) -> Json:
    """The entry itself, unless it is an adapter."""
    return next((each for each in entries if each["id"] == entry.get("parent")), entry)


def base_models(entries: list[Json]) -> dict[str, str]:
    """For each name, the model beneath it. A model's further names and its adapters share one."""
    parents = {entry["id"]: parent_of(entry, entries) if entry.get("parent") else entry for entry in entries}
    return {name: str(parent.get("root") or parent["id"]) for name, parent in parents.items()}


def listed_entry(name: str, entries: list[Json]) -> Json | None:
    for entry in entries:
        if entry["id"] in (name, f"{name}:latest") or name in (entry.get("aliases") or ()):
            return entry
    return None
