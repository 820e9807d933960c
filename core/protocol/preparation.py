"""preparation.json: what the prepare stage found when it tokenized the rows."""

from pydantic import BaseModel

from core.base.documents import Document
from core.data.problems import Problem
from core.data.rows import Split


class TokenCounts(BaseModel):
    used: int = 0
    truncated: int = 0
    tokens_computed: int = 0
    tokens_in_full_sequences: int = 0
    longest_row: int = 0


class TokenizedSplit(BaseModel):
    counts: TokenCounts = TokenCounts()
    problems: list[Problem] = []
    """Those that only the tokens show."""
    length_percentiles: dict[int, int] = {}
    """Of each row's longest sequence, before any is dropped or cut."""
    first_row: list[str] = []
    """Its sequences, decoded."""
    longest_place: str = ""


class Preparation(Document):
    max_length: int
    splits: dict[Split, TokenizedSplit]
    image_token_id: int | None = None
