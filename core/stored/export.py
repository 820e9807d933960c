"""scorewright.json: what an exported model records about itself."""

from pydantic import BaseModel, Field

from core.base.documents import Document, OmittedIfNone
from core.kinds import Kind
from core.stored.evidence import ErrorRates

METADATA_FILE = "scorewright.json"


class Probe(BaseModel, serialize_by_alias=True):
    prompt: str
    response: str
    has_image: bool = Field(alias="has_picture")
    tokens_sha256: str
    score: float


class ExportMetadata(Document):
    """scorewright.json, in a model/ or adapter/ folder."""

    kind: Kind
    precision: str
    step: OmittedIfNone[int] = None
    """The step of its run at which it was exported."""
    base_model: dict[str, str] = {}
    """The SHA256 of each of the base model's files."""
    root_model: OmittedIfNone[str] = None
    """The hub id of the model that its chain of runs started from, if that is known."""
    score_mean: float | None = None
    score_std: float | None = None
    """The mean and standard deviation are both over the held-out responses."""
    error_rates: OmittedIfNone[ErrorRates] = None
    """A cost model's, on its held-out responses."""
    probes: list[Probe] = []
    merged_in_fp32: OmittedIfNone[bool] = None
    """True if a bf16 run's weights were saved in fp32, because bf16 would round away what its adapter learned."""
