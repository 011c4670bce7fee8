"""A settings model becomes flags and environment variables. Click collects their text, and pydantic validates it."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import BaseModel, ByteSize, ValidationError
from pydantic.fields import FieldInfo

from proxy.config import ConfigError, ConfigFile
from proxy.settings import Settings
from proxy.terminal import visible

SettingsT = TypeVar("SettingsT", bound=BaseModel)

_PREFIX = "TOKENSIEVE_"
_MIN_SIMILARITY = 0.85
"""How like a setting a variable must be to count as a misspelling. The variables that Kubernetes makes for a Service,
such as TOKENSIEVE_STORE_PORT, all fall below it."""
_METAVARS = {ByteSize: "SIZE", int: "N", float: "SECONDS", Path: "PATH", dict: "JSON"}


class Flag(click.Option):
    """An option that can also be set by the variable `TOKENSIEVE_<FLAG>`."""

    def __init__(self, declarations: list[str], **attributes: Any) -> None:
        super().__init__(declarations, envvar=variable_name(declarations[0]), **attributes)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        if value and value.isspace():  # A blank TOKENSIEVE_API_KEY must not open the port to all.
            raise click.UsageError(f"{self.envvar} holds only white space.")
        # Kubernetes sets TOKENSIEVE_PORT=tcp://... in every pod near a Service named tokensieve.
        return None if self.name == "port" and value and "://" in value else value


def variable_name(flag: str) -> str:
    return _PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def refuse_misspelt_variables(commands: Iterable[click.Command]) -> None:
    """If a misspelling such as TOKENSIEVE_APIKEY were ignored, the port would be open to all."""
    flags = [param for command in commands for param in command.params if isinstance(param, Flag)]
    known = {str(flag.envvar).removeprefix(_PREFIX) for flag in flags}
    for variable, value in os.environ.items():
        name = variable.removeprefix(_PREFIX)
        unknown = value and variable.startswith(_PREFIX) and name not in known
        if unknown and (meant := get_close_matches(name.upper(), known, 1, _MIN_SIMILARITY)):
            raise click.UsageError(f"{visible(variable)} is not a setting. Did you mean {_PREFIX}{meant[0]}?")


@dataclass(frozen=True)
class Setting:
    """A field of a settings model, as `--help` and docs/settings.md describe it."""

    name: str
    field: FieldInfo

    @property
    def repeats(self) -> bool:
        return get_origin(self.field.annotation) is list

    @property
    def metavar(self) -> str:
        """What stands for the value in `--help`. It is empty for a switch."""
        types = list(_types_within(self.field.annotation))
        if bool in types:
            return ""
        if choices := next((get_args(kind) for kind in types if get_origin(kind) is Literal), None):
            return "|".join(choices)
        return next((word for kind, word in _METAVARS.items() if kind in types), "TEXT")

    @property
    def default(self) -> str:
        default = self.field.default
        if isinstance(default, ByteSize):
            return default.human_readable().replace(".0", "")
        return "" if default is False or default in (None, [], {}) else str(default)

    def option(self) -> Flag:
        notes = ""
        if self.repeats:
            notes = "  May be repeated."
        elif self.default:
            notes = f"  [default: {self.default}]"
        return Flag(
            [flag_name(self.name)],
            default=None,
            is_flag=not self.metavar,
            multiple=self.repeats or self.name == "upstream",
            callback=_one_upstream if self.name == "upstream" else None,
            metavar=self.metavar,
            help=f"{self.field.description}{notes}",
        )


def _one_upstream(context: click.Context, option: click.Parameter, urls: tuple[str, ...]) -> str | None:
    """Click would keep only the last `--upstream`, while the operator believed that all of them were served."""
    if len(set(urls)) > 1:
        raise click.UsageError("--upstream takes one server. To serve several, give each a table in --config FILE.")
    return urls[0] if urls else None


def _types_within(annotation: Any) -> Iterator[Any]:
    yield from (annotation, get_origin(annotation))
    for argument in get_args(annotation):
        yield from _types_within(argument)


def flags_of(model: type[SettingsT]) -> Callable[[Callable[[SettingsT], None]], click.Command]:
    """Make a command of a function that takes the validated model."""

    def decorate(function: Callable[[SettingsT], None]) -> click.Command:
        @wraps(function)
        def run(**values: Any) -> None:
            if stray := click.get_current_context().args:
                raise click.UsageError(f"An argument belongs to no flag. {_advice_for_stray(stray[0])}")
            given = {name: value for name, value in values.items() if value not in (None, ())}
            try:
                settings: Any = _with_config_file(model, given) if "config" in given else model(**given)
            except ValidationError as error:
                raise BadSetting(error) from None
            except ConfigError as error:
                raise click.UsageError(visible(str(error))) from None
            function(settings)

        fields = {name: field for name, field in model.model_fields.items() if not field.exclude}
        options: list[click.Parameter] = [Setting(*item).option() for item in fields.items()]
        epilog = "Every flag is also an environment variable: --api-key is TOKENSIEVE_API_KEY."
        return click.command(params=options, epilog=epilog, context_settings={"allow_extra_args": True})(run)

    return decorate


def _with_config_file(model: type[BaseModel], given: dict[str, Any]) -> BaseModel:
    """A command may have flags of its own, beside those that a config file can hold."""
    flags = {name: value for name, value in given.items() if name in Settings.model_fields}
    settings = ConfigFile(Path(given["config"])).settings(flags)
    return model(**given | {name: getattr(settings, name) for name in settings.model_fields_set})


def _advice_for_stray(argument: str) -> str:
    """The advice does not quote the argument, since that may be an API key."""
    if "://" in argument:
        return "A server's URL goes after --upstream."
    if argument.lower() in ("true", "false"):
        return "A switch takes no value: give it, or leave it out."
    return "A model goes after --model. Repeat a flag for each of its values, and put quotes around JSON."


class BadSetting(click.ClickException):
    """An invalid setting. The message names its flag or variable, but not its value, which may be a secret."""

    exit_code = 2

    def __init__(self, error: ValidationError) -> None:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if first["loc"]:
            name = str(first["loc"][0])
            source = click.get_current_context().get_parameter_source(name)
            flag = flag_name(name)
            given_as = variable_name(flag) if source is click.core.ParameterSource.ENVIRONMENT else flag
            message = f"{given_as}: {message}"
        super().__init__(visible(message))
