"""What the models of a request's parts share."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]
"""An error for each of a million items would take gigabytes."""


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """In OpenAI's API, null asks for the default."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}
