"""Reads a PEFT adapter's files without peft. Tokenizing needs the size of its embedding, and must not import torch."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from core.architectures.scorer_layouts import ADAPTER_CONFIG, APPLIED, PEFT_FILES, tensor_shapes
from core.base.documents import read_json_object
from core.base.errors import BadInput

if TYPE_CHECKING:
    from trainer.models.weights import Weights

PREFIX = "base_model.model."
VOCABULARY_MATRIX = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|tok_embeddings|lm_head)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)


def read_adapter(folder: Path) -> Weights:
    """Returns its tensors by their names in the base model, without the second copies that peft saves of some."""
    from trainer.models.weights import read_file

    saved = {name.removeprefix(PREFIX): each for name, each in read_file(_weights_file(folder)).items()}
    copies = {name: re.sub(r"\.modules_to_save(\.default)?\.", ".", name) for name in saved}
    return {plain: saved.get(plain, saved[name]) for name, plain in copies.items()}


def embedding_rows(folder: Path, rows_of_base: int) -> int:
    """Returns the size of the embedding that the adapter was trained with, as far as it has the rows."""
    path = _weights_file(folder)
    if path.suffix == ".safetensors":
        shapes = {}
        with suppress(SafetensorError):  # loading says what is wrong
            shapes = dict(tensor_shapes(path))
    else:
        from torch import load

        shapes = {}
        with suppress(Exception):  # torch raises many classes for a damaged file
            shapes = {name: each.shape for name, each in load(path, "meta", weights_only=True).items()}
    if saved := [shape[0] for name, shape in shapes.items() if VOCABULARY_MATRIX.search(name) and len(shape) == 2]:
        return max(saved)
    tokens = read_json_object(folder / ADAPTER_CONFIG).get("trainable_token_indices") or []
    tokens = [each for own in tokens.values() for each in own] if isinstance(tokens, dict) else tokens
    return max([rows_of_base, *(each + 1 for each in tokens)])


def _weights_file(folder: Path) -> Path:
    for name in PEFT_FILES[1:]:
        if (path := folder / (APPLIED + name)).exists():
            return path
    raise BadInput("the adapter has no weights.", f"It needs {PEFT_FILES[1]}.")
