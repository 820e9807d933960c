"""The names of the columns that `score` adds."""

from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Self

from core.base.errors import BadInput
from core.data.formats.headers import NOTES, column_key
from core.data.grades import SCORE_KIND
from core.data.layouts.catalog import (
    COMMON_FIELDS,
    FINISH_REASONS,
    IMAGE_FOLDER,
    PRIMARY,
    built_in_layouts,
    names_read_by,
    responses_of,
)


@dataclass(frozen=True)
class ScoreColumns:
    score: str = "score"
    scores: str = "scores"
    kind: str = SCORE_KIND
    reason: str = "reason"
    reasons: str = "reasons"
    members: str = "member_scores"

    @classmethod
    def named(cls, name: str | None) -> Self:
        """Returns the names for `--column NAME`. core/data/layouts/binding.py finds the kind and reason by them."""
        usual = cls()
        if name is None or name in (usual.score, usual.scores):
            return cls()
        if not name.strip() or not name.isprintable():
            raise BadInput(f"--column {name!a} is not a name.", "Give one such as --column reward_v2.")
        layouts = [built_in_layouts()[each] for each in PRIMARY]
        taken = {*astuple(usual), "source_file", FINISH_REASONS, IMAGE_FOLDER, NOTES}
        taken = taken.union(*(names_read_by(each, (*COMMON_FIELDS, *responses_of(each))) for each in layouts))
        if column_key(name) in taken:
            raise BadInput(
                f"--column {name}: a column of that name has another meaning, so the output would be misread.",
                f"Choose another, such as {column_key(name)}_score.",
            )
        return cls(name, name, *(f"{name}_{each}" for each in (usual.kind, usual.reason, usual.reasons, usual.members)))

    def check_sign(self, is_cost: bool) -> None:
        """Raises if the column's name would make people, or training, read the scores the wrong way round."""
        key = column_key(self.score)
        if is_cost and ("reward" in key or key == "ratings"):
            raise BadInput(
                f"--column {self.score}: that name says that higher is better, and a cost is higher for harm.",
                "Choose another, such as --column harm.",
            )
        if not is_cost and key in ("cost", "costs", "rank", "ranks"):
            raise BadInput(
                f"--column {self.score}: that name says that lower is better, and a reward is better when higher.",
                "Choose another, such as --column reward. If someone else's model gives costs, add --kind cm.",
            )

    @cached_property
    def replaced(self) -> tuple[str, ...]:
        """The input's columns that would seem to describe the new scores, even in a row that does not get them."""
        return () if self == ScoreColumns() else tuple(map(column_key, astuple(self)))
