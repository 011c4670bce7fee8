"""Reading what clients send. Types are strict, null means absent, and every refusal names its field."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from engine_adapter import Json
from proxy.errors import ApiError
from proxy.offload import cancellation_point

_EXPECTED_OBJECT = "Input should be an object"
_MAX_QUOTED = 120


class Wire(BaseModel):
    """One JSON object of a request. Fields that it does not declare are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)  # frozen, a model is a default that need not be copied

    @classmethod
    def read(cls, data: object, where: str = "") -> Self:
        """`where` is the path of `data` in the request."""
        cancellation_point()
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            path = (where + "".join(steps)).lstrip(".").removesuffix(".[key]")
            if first["type"] == "missing":
                raise missing(path) from None
            is_not_object = first["type"] in ("model_type", "dict_type")
            raise invalid(path, _EXPECTED_OBJECT if is_not_object else first["msg"]) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


W = TypeVar("W", bound=Wire)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_whole)]
Name = Annotated[str, Field(min_length=1)]


def kind_of(data: Json, where: str, default: str | None = None) -> str:
    kind = data.get("type") or default
    if kind is None:
        raise missing(f"{where}.type")
    if not isinstance(kind, str):
        raise invalid(f"{where}.type", "Input should be a valid string")
    return kind


def read_kind(kinds: Mapping[str, type[W]], data: Json, where: str, default: str | None = None) -> W:
    """Read an object as the model that its `type` names."""
    kind = kind_of(data, where, default)
    if kind not in kinds:
        raise unsupported(f"{where}.type", f"{quoted(kind)} is not one of {', '.join(kinds)}")
    return kinds[kind].read(data, where)


def each(objects: list[Json], where: str) -> Iterator[tuple[Json, str]]:
    """Each object with its path."""
    return ((data, f"{where}[{index}]") for index, data in enumerate(objects))


def quoted(text: str) -> str:
    """A client's text, fit for an error message."""
    return repr(_shortened(text))


def missing(path: str) -> ApiError:
    return _refusal(path, "is required", "missing_required_parameter")


def invalid(path: str, problem: str) -> ApiError:
    return _refusal(path, f"is invalid: {problem}", "invalid_value")


def unsupported(path: str, reason: str) -> ApiError:
    return _refusal(path, f"is not supported: {reason}", "unsupported_parameter")


def _refusal(path: str, predicate: str, code: str) -> ApiError:
    return ApiError(400, f"{quoted(path)} {predicate}.", code=code, param=_shortened(path))


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "..."
