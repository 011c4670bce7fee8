"""A config file. Its keys are the flags' names: those at the top are defaults, and each [models.NAME] table is a model.

A table's own key wins over a flag or a variable, which wins over the top of the file.
"""

import json
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engine_adapter import EngineOptions
from proxy.settings import ExistingServer, Parsing, Settings

_OF_A_MODEL = {*ExistingServer.model_fields, *Parsing.model_fields, *EngineOptions.model_fields, "aliases"}
_OF_A_MODEL |= {"max_tools", "max_schema_bytes", "max_choices", "max_held_chars", "max_event_bytes"}
_OF_A_MODEL -= {"shadow"}
_AT_THE_TOP = {name for name, field in Settings.model_fields.items() if not field.exclude} - {"config"}
_PATHS, _NAMES_OR_PATHS = ("chat_template", "capture"), ("format", "tokenizer", "model", "draft_model")
_LISTS = ("api_key", "allow_origin", "pass_route", "aliases")
_ONE_TABLE_EACH = "write each model as a table, [models.NAME]"

Place = tuple[str, ...]
"""The keys that lead to a value."""


class ConfigError(ValueError):
    """One line that names the file and the line. It quotes no value, since that may be a secret."""


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._places: dict[Place, Place] = {}
        """Where each setting is in the file, whose keys may have hyphens."""
        try:
            data = path.read_bytes()
            self._text = data.decode(json.detect_encoding(data))  # UTF-8, or what its byte-order mark says
            self._document = tomllib.loads(self._text)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8. Save it as UTF-8.") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not TOML: {error}.") from None

    def settings(self, flags: Mapping[str, Any]) -> Settings:
        """Raises `ValidationError` for a bad flag, and `ConfigError` for a fault of the file."""
        top = dict(self._document)
        tables = top.pop("models", {})
        if not isinstance(tables, dict):
            raise self._error(("models",), _ONE_TABLE_EACH)
        defaults = self._read(top, (), _AT_THE_TOP)
        shared = defaults | dict(flags)
        inherited = {name: (name,) for name in defaults if name not in flags}
        models = [self._model(name, table, shared, inherited) for name, table in tables.items()]
        self._check_names(models)
        self._check_shared_tokenizer(models)
        return self._validated(shared | {"models": models}, inherited, ())

    def _model(self, name: str, table: object, shared: Mapping[str, Any], inherited: Mapping[str, Place]) -> Settings:
        place = ("models", name)
        if not isinstance(table, dict):
            raise self._error(place, _ONE_TABLE_EACH)
        own = self._read(table, place, _OF_A_MODEL)
        values = {**shared, **own, "name": name}
        if own.get("upstream_key") == "":
            del values["upstream_key"]
        if "model" not in own:
            # A default model is for the bundled engine. With no model named at all, the table's name is the model's.
            if values.get("upstream"):
                values.pop("model", None)
            if "model" not in values and ("tokenizer" in own or not values.get("upstream")):
                values["model"] = name
        return self._validated(values, {**inherited, **{key: (*place, key) for key in own}}, place)

    def _read(self, table: Mapping[str, Any], place: Place, known: Collection[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in table.items():
            name = key.replace("-", "_")
            if name == "model" and isinstance(value, dict):
                raise self._error((*place, key), _ONE_TABLE_EACH)
            if name not in known:
                raise self._error((*place, key), _unknown_key(key, value, place, known))
            if name in values:
                raise self._error((*place, key), f"{key} is given twice")
            values[name], self._places[(*place, name)] = self._as_flag(name, value), (*place, key)
        return values

    def _as_flag(self, name: str, value: object) -> object:
        """One value may stand for a list, and a path starts at the file's folder."""
        if not isinstance(value, str):
            return value
        if name in _PATHS or name in _NAMES_OR_PATHS:
            with suppress(OSError, RuntimeError):
                path = self._path.parent.absolute() / Path(value).expanduser()
                is_there = path.is_file() if name == "format" else path.is_dir()
                if value and (name in _PATHS or is_there or path.suffix == ".toml"):
                    return str(path)
        return [value] if name in _LISTS else value

    def _validated(self, values: Mapping[str, Any], from_the_file: Mapping[str, Place], table: Place) -> Settings:
        try:
            return Settings(**values)
        except ValidationError as error:
            first = error.errors()[0]
            name, problem = str(first["loc"][0]) if first["loc"] else "", first["msg"].removeprefix("Value error, ")
            if name in from_the_file:
                place = self._places[from_the_file[name]]
                raise self._error(place, f"{place[-1]}: {problem}") from None
            if table and not name:
                raise self._error(table, problem) from None
            raise

    def _check_names(self, models: list[Settings]) -> None:
        taken = {model.name for model in models}
        for model in models:
            for alias in model.aliases:
                if alias in taken:
                    raise self._error(("models", str(model.name), "aliases"), f"the name {alias!r} is used twice")
                taken.add(alias)

    def _check_shared_tokenizer(self, models: list[Settings]) -> None:
        """Only a server can say whether two of its names have one base model. Across servers, nothing can."""
        heirs = [m for m in models if m.tokenizer and ("models", m.name, "tokenizer") not in self._places]
        if len({(model.upstream, model.model) for model in heirs}) > 1:
            problem = (
                f"this model would share one tokenizer with {heirs[0].name!r}. Name it in each table that needs it"
            )
            raise self._error(("models", str(heirs[-1].name)), problem)

    def _error(self, place: Place, problem: str) -> ConfigError:
        return ConfigError(f"{self._path}, line {self._line_of(place)}: {problem.rstrip('.')}.".replace("?.", "?"))

    def _line_of(self, place: Place) -> int:
        """tomllib keeps no positions, so we look for the shortest beginning of the file that has the key."""
        lines, last_whole = self._text.split("\n"), 0
        for count in range(1, len(lines) + 1):
            with suppress(ValueError):
                found: Any = tomllib.loads("\n".join(lines[:count]) + "\n")
                for key in place:
                    found = found.get(key) if isinstance(found, dict) else None
                if found is not None:
                    break
                last_whole = count
        return last_whole + 1


def _unknown_key(key: str, value: object, place: Place, known: Collection[str]) -> str:
    name = key.replace("-", "_")
    if name in _AT_THE_TOP:
        return f"{key} is for the whole server. Put it at the top of the file, before the first table"
    if name in _OF_A_MODEL:
        return f"{key} belongs in a [models.NAME] table"
    if meant := get_close_matches(name.lower(), [*known, *([] if place else ["models"])], 1):
        return f"{key!r} is not a setting. Did you mean {meant[0] if '_' in key else meant[0].replace('_', '-')}?"
    if place and isinstance(value, dict):
        return f"a name with a dot in it needs quotes, as in [models.{json.dumps(f'{place[1]}.{key}')}]"
    return f"{key!r} is not a setting. `tokensieve serve --help` lists them"
