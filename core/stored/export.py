"""scorewright.json: what an exported model records about itself."""

from pydantic import BaseModel, Field

from core.base.documents import Document, OmittedIfNone
from core.kinds import Kind
from core.stored.evidence import ErrorRates

METADATA_FILE = "scorewright.json"


class Probe(BaseModel, serialize_by_alias=True):
    prompt: str
    """The row's prompt."""
    response: str
    """Its response."""
    has_image: bool = Field(alias="has_picture")
    """Whether it has an image."""
    tokens_sha256: str
    """The digest of its tokens."""
    score: float
    """Its score."""


class ExportMetadata(Document):
    """scorewright.json, in a model/ or adapter/ folder.

    Reference: files > Exported models > scorewright.json

    Each scoring command runs the probes when it loads the model. It rejects the model if the tokens differ, or if the
    scores are past the proof's percentages. With `--bits`, only the tokens are compared. `--skip-probes` turns the
    check off.
    """

    kind: Kind
    """The kind of run that trained it."""
    precision: str
    """The precision that it was trained in."""
    step: OmittedIfNone[int] = None
    """The step of its run at which it was exported."""
    base_model: dict[str, str] = {}
    """The SHA256 of each of the base model's files."""
    root_model: OmittedIfNone[str] = None
    """The hub id of the model that its chain of runs started from, if that is known."""
    score_mean: float | None = None
    """A scorer's mean score on the held-out responses."""
    score_std: float | None = None
    """The standard deviation of those scores."""
    error_rates: OmittedIfNone[ErrorRates] = None
    """A cost model's, on its held-out responses, with the keys that eval.json has for them."""
    probes: list[Probe] = []
    """For a scorer: a few rows, with the tokens and scores that it gave them."""
    merged_in_fp32: OmittedIfNone[bool] = None
    """True if a bf16 run's weights were saved in fp32, because bf16 would round away what its adapter learned."""
