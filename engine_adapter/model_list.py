"""Reading the entries of a server's `/v1/models`, among which may be aliases and LoRA adapters."""

from engine_adapter.json_text import Json


def parent_of(entry: Json, entries: list[Json]) -> Json:
    """The entry of a LoRA adapter's base model. Any other entry is returned as it is."""
    return next((each for each in entries if each["id"] == entry.get("parent")), entry)


def base_models(entries: list[Json]) -> dict[str, str]:
    """Maps each listed name to its base model. A model's aliases and LoRA adapters all map to the same one."""
    parents = {entry["id"]: parent_of(entry, entries) if entry.get("parent") else entry for entry in entries}
    return {name: str(parent.get("root") or parent["id"]) for name, parent in parents.items()}


def listed_entry(name: str, entries: list[Json]) -> Json | None:
    """The entry with this name or alias. Ollama lists `name` as `name:latest`."""
    for entry in entries:
        if entry["id"] in (name, f"{name}:latest") or name in (entry.get("aliases") or ()):
            return entry
    return None
