"""The base class of a recipe and its sections."""

from pydantic import BaseModel, ConfigDict

NULLS = ("", "~", "null", "Null", "NULL")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)
