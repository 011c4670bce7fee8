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

_MODEL_KEYS = {*ExistingServer.model_fields, *Parsing.model_fields, *EngineOptions.model_fields, "aliases"}
_MODEL_KEYS |= {"max_tools", "max_schema_bytes", "max_choices", "max_held_chars", "max_event_bytes"}
_MODEL_KEYS -= {"shadow"}
_TOP_KEYS = {name for name, field in Settings.model_fields.items() if not field.exclude} - {"config"}
_PATH_KEYS = ("chat_template", "capture")
_NAME_OR_PATH_KEYS = ("format", "tokenizer", "model", "draft_model")
_LIST_KEYS = ("api_key", "allow_origin", "pass_route", "aliases")
_ONE_TABLE_EACH = "write each model as a table, [models.NAME]"

KeyPath = tuple[str, ...]
"""The keys that lead to a value in the file, such as `("models", "coder", "upstream")`."""


class ConfigError(ValueError):
    """An error in the file, as one line that says where it is. It quotes no value, since that may be a secret."""


class ConfigFile:
    """A parsed config file. It keeps its text, so that an error can name a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._key_paths: dict[KeyPath, KeyPath] = {}
        """From each setting's path with underscores to its path as the file spells it, which may have hyphens."""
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
        """Raises `ValidationError` for a bad flag, and `ConfigError` for an error in the file."""
        top = dict(self._document)
        tables = top.pop("models", {})
        if not isinstance(tables, dict):
            raise self._error(("models",), _ONE_TABLE_EACH)
        defaults = self._read_table(top, (), _TOP_KEYS)
        shared = defaults | dict(flags)
        inherited = {name: (name,) for name in defaults if name not in flags}
        models = [self._model_settings(name, table, shared, inherited) for name, table in tables.items()]
        self._check_names(models)
        self._check_shared_tokenizer(models)
        return self._validate(shared | {"models": models}, inherited, ())

    def _model_settings(
        self, name: str, table: object, shared: Mapping[str, Any], inherited: Mapping[str, KeyPath]
    ) -> Settings:
        key_path = ("models", name)
        if not isinstance(table, dict):
            raise self._error(key_path, _ONE_TABLE_EACH)
        own = self._read_table(table, key_path, _MODEL_KEYS)
        values = {**shared, **own, "name": name}
        if own.get("upstream_key") == "":
            del values["upstream_key"]  # The table opts out of the key that the other upstreams share.
        if "model" not in own:
            # A `model` at the top or in a flag is meant for the bundled engine, so an upstream does not inherit it.
            if values.get("upstream"):
                values.pop("model", None)
            # The bundled engine, or a tokenizer, needs a named model. If none is named, the table's name is used.
            if "model" not in values and ("tokenizer" in own or not values.get("upstream")):
                values["model"] = name
        return self._validate(values, {**inherited, **{key: (*key_path, key) for key in own}}, key_path)

    def _read_table(self, table: Mapping[str, Any], key_path: KeyPath, known: Collection[str]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in table.items():
            name = key.replace("-", "_")
            if name == "model" and isinstance(value, dict):
                raise self._error((*key_path, key), _ONE_TABLE_EACH)
            if name not in known:
                raise self._error((*key_path, key), _unknown_key_problem(key, value, key_path, known))
            if name in values:
                raise self._error((*key_path, key), f"{key} is given twice")
            values[name] = self._as_flag_value(name, value)
            self._key_paths[(*key_path, name)] = (*key_path, key)
        return values

    def _as_flag_value(self, name: str, value: object) -> object:
        """Convert a value to a flag's. One string may stand for a list, and a path starts at the file's folder."""
        if not isinstance(value, str):
            return value
        if name in _PATH_KEYS or name in _NAME_OR_PATH_KEYS:
            with suppress(OSError, RuntimeError):
                path = self._path.parent.absolute() / Path(value).expanduser()
                is_there = path.is_file() if name == "format" else path.is_dir()
                if value and (name in _PATH_KEYS or is_there or path.suffix == ".toml"):
                    return str(path)
        return [value] if name in _LIST_KEYS else value

    def _validate(self, values: Mapping[str, Any], from_the_file: Mapping[str, KeyPath], table: KeyPath) -> Settings:
        """`from_the_file` says where the file gave each of its values. Any other value came from a flag."""
        try:
            return Settings(**values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0]) if first["loc"] else ""
            problem = first["msg"].removeprefix("Value error, ")
            if name in from_the_file:
                key_path = self._key_paths[from_the_file[name]]
                raise self._error(key_path, f"{key_path[-1]}: {problem}") from None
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
        """Different models may not inherit one tokenizer, since one of them could be sent the other's token ids."""
        heirs = [m for m in models if m.tokenizer and ("models", m.name, "tokenizer") not in self._key_paths]
        if len({(model.upstream, model.model) for model in heirs}) > 1:
            problem = (
                f"this model would share one tokenizer with {heirs[0].name!r}. Name it in each table that needs it"
            )
            raise self._error(("models", str(heirs[-1].name)), problem)

    def _error(self, key_path: KeyPath, problem: str) -> ConfigError:
        message = f"{self._path}, line {self._line_of(key_path)}: {problem.rstrip('.')}."
        return ConfigError(message.replace("?.", "?"))

    def _line_of(self, key_path: KeyPath) -> int:
        """tomllib keeps no positions, so we look for the shortest beginning of the file that has the key."""
        lines = self._text.split("\n")
        last_whole = 0  # The longest beginning that is valid TOML without the key. A value may span many lines.
        for count in range(1, len(lines) + 1):
            with suppress(ValueError):
                found: Any = tomllib.loads("\n".join(lines[:count]) + "\n")
                for key in key_path:
                    found = found.get(key) if isinstance(found, dict) else None
                if found is not None:
                    break
                last_whole = count
        return last_whole + 1


def _unknown_key_problem(key: str, value: object, key_path: KeyPath, known: Collection[str]) -> str:
    name = key.replace("-", "_")
    if name in _TOP_KEYS:
        return f"{key} is for the whole server. Put it at the top of the file, before the first table"
    if name in _MODEL_KEYS:
        return f"{key} belongs in a [models.NAME] table"
    if meant := get_close_matches(name.lower(), [*known, *([] if key_path else ["models"])], 1):
        return f"{key!r} is not a setting. Did you mean {meant[0] if '_' in key else meant[0].replace('_', '-')}?"
    if key_path and isinstance(value, dict):
        return f"a name with a dot in it needs quotes, as in [models.{json.dumps(f'{key_path[1]}.{key}')}]"
    return f"{key!r} is not a setting. `tokensieve serve --help` lists them"
