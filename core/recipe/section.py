"""What a recipe's sections are made of: their base class, and the type of a chat template's arguments."""

import json
import re
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue
from pydantic_core import PydanticCustomError

NULLS = ("", "~", "null", "Null", "NULL")
NOT_ARGUMENTS = re.compile(
    r"messages|conversations?|tools|chat_template|add_generation_prompt|continue_final_message|tokenize|padding"
    r"|truncation|max_length|return_\w+|\w+_kwargs|(bos|eos|pad|unk|image)_token|strftime_now|raise_exception|self"
)
"""What the conversation and the tokenizer give a template, and the options of `apply_chat_template` itself."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True)


def why_not_argument(name: str) -> str | None:
    if not (name.isidentifier() and name.isascii()):
        return f"{name!a} is not the name of a template's variable"
    return f"`{name}` is Scorewright's to set" if NOT_ARGUMENTS.fullmatch(name) else None


def _typed(value: JsonValue) -> JsonValue:
    """Recipes and command lines hold only text, and a template tells false from "false"."""
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            found = json.loads(value.lower() if value.lower() in ("true", "false") else value)
            json.dumps(found, allow_nan=False)
            return value if isinstance(found, str) else _typed(found)
    return value


def _checked(arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if problem := next(filter(None, map(why_not_argument, arguments)), None):
        raise PydanticCustomError("argument", "has a wrong name: {problem}", {"problem": problem})
    return {name: _typed(value) for name, value in sorted(arguments.items()) if value is not None}


TemplateArgs = Annotated[dict[str, JsonValue], AfterValidator(_checked)]
"""The arguments of a chat template, which a recipe and a row may both give."""
