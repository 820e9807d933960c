"""`scorewright generate`: writes each row with a policy's responses to its prompt."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from core.kinds import GENERATING
from core.layouts.catalog import FINISH_REASONS, IMAGE_FOLDER
from core.layouts.grades import GRADES, SCORE_KIND
from core.protocol.scores import Responses
from core.tables.headers import column_key
from harness.inference.launching import Policies
from harness.inference.row_output import NoResults, row_writer
from harness.inference.rows import OF_A_COST_LIMIT, Record, RowFiles, stage_rows, with_columns

OF_EARLIER_RESPONSES = (
    *("responses", FINISH_REASONS, *GRADES, "is_safe", "costs", "gold_scores", "member_scores"),
    *(SCORE_KIND, "best_index", "best_response", *OF_A_COST_LIMIT),
)
"""Columns about the responses that the row had. Under their own names they would seem to be about the new ones."""


def generate_files(files: RowFiles, policies: Policies, seed: int, out: Path | None) -> dict[str, Any]:
    """Writes the rows to `out`, or else to stdout, and returns a summary.

    Reference: json > generate

    - `out`: the file.
    - `rows`, `unanswered`, `first_reason`: how many rows there are, how many got no response, and why the first did
      not.
    - `responses`, `cut_off`, `response_tokens`: how many there are, how many were cut off, and their mean length.
    """
    counts, first_reason = Counter[str](), None
    with row_writer(out, policies) as write:
        staged = stage_rows(files, policies, GENERATING)
        results = policies.generate(staged.folder, staged.count, seed)
        for file, record, _, problem in staged.in_order():
            found = Responses(reason=problem)
            if not problem:
                sample, (found,) = next(results)
                problem = found.reason and f"{sample.place}: {found.reason}"
            first_reason = first_reason or problem
            cut_off = found.finish_reasons.count("length")
            counts.update(rows=1, unanswered=bool(problem), responses=len(found.texts), cut_off=cut_off)
            counts.update(tokens=sum(found.tokens))
            columns: Record = {"responses": found.texts or None, FINISH_REASONS: found.finish_reasons or None}
            columns |= {"reason": found.reason} if found.reason else {}
            columns |= _image_folder(record, staged.image_folders.get(file), out)
            columns |= {"source_file": file} if len(files.files) > 1 else {}
            was_generated = FINISH_REASONS in record
            write(with_columns(record, columns, (*OF_EARLIER_RESPONSES, *["reason"] * was_generated)))
        if not counts["responses"]:
            raise NoResults("a response", counts["rows"], first_reason)
    figures = {key: int(counts[key]) for key in ("rows", "unanswered", "responses", "cut_off")}
    return figures | {"response_tokens": counts["tokens"] / counts["responses"], "first_reason": first_reason}


def _image_folder(record: Record, folder: Path | None, out: Path | None) -> Record:
    """Image paths are relative to a data file. If the output is elsewhere, a column says where they lead from."""
    keys = set(map(column_key, record))
    if folder is None or {IMAGE_FOLDER, FINISH_REASONS} <= keys:
        return {}
    is_needed = IMAGE_FOLDER in keys or out is None or not folder.samefile(out.absolute().parent)
    return {IMAGE_FOLDER: os.path.abspath(folder)} if is_needed else {}  # noqa: PTH100 - it must keep symlinks
