"""The recipe's `data` keys: where the rows are, how they are read, and which other data sets are mixed in."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, StringConstraints, field_validator
from pydantic_core import PydanticCustomError

from core.recipe.section import NULLS, Section

MAIN = "main"
"""The name of `data.train` among the data sets of a mix."""
MAX_WEIGHT = 100


def _null(value: Any) -> Any:
    return None if isinstance(value, str) and value in NULLS else value


def _as_expression(value: Any) -> Any:
    """YAML reads the unquoted JMESPath expression `[a, b]` as a list."""
    is_split = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return f"[{', '.join(value)}]" if is_split else _null(value)


class FirstOf(Section):
    first_of: tuple[str, ...]


Values = dict[str, dict[str, Annotated[str | None, BeforeValidator(_null)]]]
"""By field, what each label in the file means. None means that the row has no label."""
OptionalText = Annotated[str | None, BeforeValidator(_null)]


class Layout(Section):
    """A layout file. docs/layouts.md describes the keys."""

    name: str
    extends: OptionalText = None
    columns: dict[str, Annotated[str | FirstOf | None, BeforeValidator(_as_expression)]] = {}
    values: Values = {}
    where: OptionalText = None
    needs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()
    when: OptionalText = None
    kinds: tuple[str, ...] = ()
    beats: tuple[str, ...] = ()
    doubtful: tuple[str, ...] = ()
    hint: OptionalText = None


class DataSet(Section):
    """The keys that each data set of a run has."""

    train: str
    """A file, folder, glob or hub data set. `:NAME` after a folder or data set names the split."""
    eval: str | None = None
    """Held-out data, in the same forms as `train`. If null, `eval_fraction` of the training rows is held out."""
    revision: str | None = None
    limit_train: PositiveInt | None = None
    limit_eval: PositiveInt | None = None
    weight: Annotated[float, Field(gt=0, le=MAX_WEIGHT)] = 1.0
    """How many times each training row is used in an epoch. A fraction takes a fixed sample."""
    layout: str | Layout | None = None
    """A built-in layout's name, or the contents of a layout file. Unset: detected from the columns."""
    columns: dict[str, Annotated[str | None, BeforeValidator(_as_expression)]] = {}
    """Maps our name for a column to the file's, or to a JMESPath expression. `image: null` ignores the images."""
    values: Values = {}
    where: str | None = None
    """A JMESPath filter. Only the rows for which it is true are read."""
    sheet: str | None = None


class DataSection(DataSet):
    train: str = "saferlhf-v/BeaverTails-V:train"
    eval: str | None = "saferlhf-v/BeaverTails-V:evaluation"
    mix: dict[Annotated[str, StringConstraints(pattern=r"^[\w-]{1,40}$")], DataSet] = {}
    """More data sets, by name."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    sft: str | None = None
    """For RL: example responses, whose SFT loss is added to every update."""
    sft_revision: str | None = None
    pin: str | None = None
    max_length: PositiveInt = 4096
    """The maximum tokens in a sequence, including image tokens. The model's context length also limits it."""
    too_long: Literal["drop", "truncate", "error"] | None = None
    """Unset: drop long rows, but fail if that would lose more than a tenth of the rows."""
    bad_rows: Literal["error", "skip"] = "error"

    @field_validator("mix")
    @classmethod
    def _leaves_main_free(cls, mix: dict[str, DataSet]) -> dict[str, DataSet]:
        if MAIN in mix:
            raise PydanticCustomError("name", f"cannot have a set named {MAIN}, which stands for data.train")
        return dict(sorted(mix.items()))  # so that the order of the keys cannot change a result

    @property
    def has_held_out(self) -> bool:
        return bool(self.eval_fraction) or any(each.eval for each in self.sets().values())

    def sets(self) -> dict[str, "DataSection"]:
        """Returns each data set by name, as if it were the run's only one."""
        mixed = {name: dict(each) | {"pin": None} for name, each in self.mix.items()}
        return {name: self.model_copy(update=keys | {"mix": {}}) for name, keys in {MAIN: {}, **mixed}.items()}


def part_name(data_set: str, split: str) -> str:
    """Names one split of one data set, as the receipt's folders do: train, eval, or NAME.train."""
    return split if data_set == MAIN else f"{data_set}.{split}"


def key_of_part(part: str) -> str:
    """Returns the recipe key that has a part's source."""
    return f"data.mix.{part}" if "." in part else f"data.{part}"


def part_of_key(key: str) -> str:
    rest = key.removeprefix("data.")
    return rest.removeprefix("mix.") if rest.count(".") > 1 else rest
