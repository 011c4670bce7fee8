"""Reading the JSON objects of a request. Types are strict, null means absent, and every error names its field.

Throughout the dialects, `where` is an object's path in the request, such as `messages[2].content`.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from engine_adapter import Json
from proxy.errors import ApiError
from proxy.offload import cancellation_point

_EXPECTED_OBJECT = "Input should be an object"
_MAX_QUOTED_CHARS = 120


class RequestObject(BaseModel):
    """One JSON object of a request. Fields that it does not declare are ignored."""

    # When a frozen model is a field's default, pydantic need not copy it for each request.
    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def read(cls, data: object, where: str = "") -> Self:
        """Validate `data`, or raise an `ApiError` that names the first bad field."""
        cancellation_point()
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
            path = (where + "".join(steps)).lstrip(".").removesuffix(".[key]")
            if first["type"] == "missing":
                raise missing(path) from None
            # pydantic's own message would name one of our classes, or a Python type.
            is_not_object = first["type"] in ("model_type", "dict_type")
            raise invalid(path, _EXPECTED_OBJECT if is_not_object else first["msg"]) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


ObjectT = TypeVar("ObjectT", bound=RequestObject)

ObjectWithPath = tuple[Json, str]
"""An object that has not been read yet, and its path in the request."""


def _int_if_whole(value: object) -> object:
    """Some clients write 5 as 5.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_int_if_whole)]
Name = Annotated[str, Field(min_length=1)]


def type_of(data: Json, where: str, default: str | None = None) -> str:
    kind = data.get("type") or default
    if kind is None:
        raise missing(f"{where}.type")
    if not isinstance(kind, str):
        raise invalid(f"{where}.type", "Input should be a valid string")
    return kind


def read_by_type(models: Mapping[str, type[ObjectT]], data: Json, where: str, default: str | None = None) -> ObjectT:
    """Read an object as the model that its `type` names."""
    kind = type_of(data, where, default)
    if kind not in models:
        raise unsupported(f"{where}.type", f"{quoted(kind)} is not one of {', '.join(models)}")
    return models[kind].read(data, where)


def with_paths(objects: list[Json], where: str) -> Iterator[ObjectWithPath]:
    return ((data, f"{where}[{index}]") for index, data in enumerate(objects))


def quoted(text: str) -> str:
    """A client's text, shortened and in quotes, for an error message."""
    return repr(_shortened(text))


def missing(path: str) -> ApiError:
    return _field_error(path, "is required", "missing_required_parameter")


def invalid(path: str, problem: str) -> ApiError:
    return _field_error(path, f"is invalid: {problem}", "invalid_value")


def unsupported(path: str, reason: str) -> ApiError:
    return _field_error(path, f"is not supported: {reason}", "unsupported_parameter")


def _field_error(path: str, predicate: str, code: str) -> ApiError:
    return ApiError(400, f"{quoted(path)} {predicate}.", code=code, param=_shortened(path))


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "..."
