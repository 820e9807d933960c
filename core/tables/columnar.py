"""Reads Parquet and Arrow files.

Reference: layouts > File formats > Parquet and Arrow

These are `.parquet`, `.arrow`, and a `save_to_disk` folder. A `ClassLabel` is read as its name. Bytes that are UTF-8
are read as text, and times are cut to microseconds.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from core.base.errors import BadInput
from core.rows.problems import MAX_IMAGE_BYTES, RowProblem
from core.tables.text import Record

BATCH_ROWS = 32


def columnar_records(path: Path, is_parquet: bool) -> Iterator[Record]:
    import pyarrow

    try:
        for schema, batch in _parquet_batches(path) if is_parquet else _arrow_batches(path):
            if len(set(schema.names)) < len(schema.names):
                raise RowProblem(
                    max(schema.names, key=schema.names.count), "two columns have this name.", fault="repeated_column"
                )
            class_names = _class_names(schema)
            for record in batch.from_arrays(list(map(_readable, batch.columns)), schema.names).to_pylist():
                yield record | {name: names.get(record.get(name)) for name, names in class_names.items()}
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise BadInput(
            f"{path} is not a valid {'Parquet' if is_parquet else 'Arrow'} file: {error}",
            "Copy or download it again. If it is a Git LFS pointer, run `git lfs pull`.",
            cause="damaged_file",
        ) from error


def _readable(column: Any) -> Any:
    """Some writers, such as Impala, do not mark their text as text. An image is not UTF-8, and stays bytes."""
    import pyarrow

    if column.type in (pyarrow.binary(), pyarrow.large_binary()):
        with suppress(pyarrow.ArrowInvalid):
            return column.cast(pyarrow.large_string())
    coarser = _in_microseconds(column.type)
    return column if coarser == column.type else column.cast(coarser, safe=False)


@lru_cache
def _in_microseconds(kind: Any) -> Any:
    """pandas writes times in nanoseconds, which Python's cannot hold."""
    import pyarrow

    if isinstance(kind, pyarrow.StructType):
        return pyarrow.struct([each.with_type(_in_microseconds(each.type)) for each in kind])
    if isinstance(kind, pyarrow.ListType | pyarrow.LargeListType):
        of = pyarrow.list_ if isinstance(kind, pyarrow.ListType) else pyarrow.large_list
        return of(kind.value_field.with_type(_in_microseconds(kind.value_type)))
    if getattr(kind, "unit", None) != "ns":
        return kind
    if isinstance(kind, pyarrow.TimestampType):
        return pyarrow.timestamp("us", kind.tz)
    return pyarrow.duration("us") if isinstance(kind, pyarrow.DurationType) else pyarrow.time64("us")


def _parquet_batches(path: Path) -> Iterator[tuple[Any, Any]]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            if group.total_byte_size > MAX_IMAGE_BYTES * max(1, group.num_rows):
                raise RowProblem(
                    None,
                    f"its rows decompress to over the limit of {MAX_IMAGE_BYTES >> 20} MiB each.",
                    fault="row_too_large",
                )
            for batch in file.iter_batches(BATCH_ROWS, row_groups=[index], use_threads=False):
                yield file.schema_arrow, batch


def _arrow_batches(path: Path) -> Iterator[tuple[Any, Any]]:
    import pyarrow.ipc

    with path.open("rb") as file:
        if file.peek(6)[:6] == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:  # the streaming format, which `datasets.save_to_disk` writes
            batches = reader = pyarrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)
            for start in range(0, len(batch), BATCH_ROWS):
                yield reader.schema, batch.slice(start, BATCH_ROWS)


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Returns the class names of each ClassLabel column. `datasets` stores only the index, where 0 may mean "yes"."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: dict(enumerate(feature["names"]))
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in schema.names
        }
    return {}
