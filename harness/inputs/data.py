"""Chooses the files that a data source names.

Reference: layouts > Folders and the hub

If a folder or data set lacks the split that is asked for, a mix of files named for another split and files named for
none is an error. Other skipped files are reported.

In a folder, an Excel, zstd, bzip2 or xz file is often a copy of another. So these are used only if the split has no
file in another format. Otherwise one is left out if it has the name of a file that is used, and is refused if not. A
glob says which to use.
"""

import glob
import os
import posixpath
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path

from core.base.errors import NoResources
from core.recipe.data_sections import DataSection
from core.recipe.schema import TINY_DATA
from core.recipe.sources import FILE_SUFFIX, anchor_source, is_local, separate_split
from core.rows.sample import Split
from core.tables.files import COLUMNAR, FORMATS, SUFFIXES, TEXT, DataFile
from harness.host.input_files import InputFile
from harness.host.pins import Manifest, find_manifest, hash_and_verify
from harness.inputs.hub import NUMBERED_SHARD, Folder, HubRepo, Place, open_folder, open_hub_repo
from harness.inputs.input import BadSource
from harness.report.reporter import Reporter
from harness.report.terminal import plural

DEFAULT_SPLITS = {"train": ("train",), "eval": ("eval", "evaluation", "validation", "valid", "val", "dev", "test")}
ALL_SPLITS = (*DEFAULT_SPLITS["train"], *DEFAULT_SPLITS["eval"])
# Beside one of these, a workbook or a zstd, bzip2 or xz file is often a copy, whose rows would be read twice.
PREFERRED_SUFFIXES = (*COLUMNAR, *TEXT, *(f"{text}.gz" for text in TEXT))
# Metadata that `datasets` and the hub keep beside the data. cache-*.arrow files hold results of `map`, not the data.
NOT_DATA = re.compile(r"(^|/)(state\.json|dataset_(dict|infos?)\.json|cache-[^/]*\.arrow|croissant\.json)$")
# Excel keeps one beside each workbook that is open.
LOCK_FILE = re.compile(r"(^|/)~\$[^/]*\.xls[xm]?$", re.IGNORECASE)
READABLE = f"Scorewright reads {FORMATS}."


@dataclass(frozen=True)
class DataSource:
    split: Split
    place: Place
    names: list[str]
    manifest: Manifest | None
    also_pinned: list[str]
    """The files that the pin lists for this split. It is an error if the cache or folder lacks one."""
    passed_over: Sequence[str] = ()
    """The split's files that could be read, and are left out for their format, with no namesake that is used."""

    def files(self) -> list[DataFile]:
        is_remote = not isinstance(self.place, Folder)
        return [
            DataFile(name, self.place.fetch(name), partial(self._fetch_beside, name) if is_remote else None)
            for name in self.names
        ]

    def _fetch_beside(self, data_file: str, relative: str) -> None:
        if (name := posixpath.normpath(posixpath.join(posixpath.dirname(data_file), relative))) in self._all_names:
            self.place.fetch(name)

    @cached_property
    def _all_names(self) -> frozenset[str]:
        return frozenset(self.place.names)

    def pinned_hash(self, path: Path) -> str | None:
        """Looks up a file's pinned hash by the end of its path, so a folder's pin also covers a file or glob in it."""
        parts, pinned = Path(os.path.normpath(path)).parts, self.manifest.files if self.manifest else {}
        return next((pinned[name] for start in range(len(parts)) if (name := "/".join(parts[start:])) in pinned), None)

    def verified_files(self) -> list[InputFile]:
        files = {file.name: file.path for file in self.files()}
        if self.manifest is None:
            return hash_and_verify(files, {}, ())
        expected = {name: self.manifest.files[name] for name in self.also_pinned}
        expected |= {name: digest for name, path in files.items() if (digest := self.pinned_hash(path))}
        return hash_and_verify(files, expected, files if self.split == "train" else ())


def open_data(
    settings: DataSection, split: Split, reporter: Reporter, key: str = "", recorded: Collection[str] = ()
) -> DataSource | None:
    """Finds the files of a split's source, or returns None if it is unset.

    `key` is the source's name in messages, and defaults to data.train or data.eval. `recorded` has the names of
    the files that the run's receipt lists for the split.
    """
    key = key or f"data.{split}"
    source: str | None = getattr(settings, split)
    if source is None:
        return None
    location, split_name = separate_split(source)
    is_main = is_local(settings.train) or separate_split(settings.train)[0] == location
    revision = settings.revision if is_main else None
    manifest = find_manifest("data", settings.pin, location, revision)
    place: Place
    if not is_local(location):
        place = open_hub_repo(location, "dataset", revision, manifest, reporter)
    elif Path(location).is_dir():
        place = open_folder(Path(location), deep=True)
    elif split_name:
        raise BadSource(
            key,
            f"there is no folder {location}.",
            "Only a folder or a hub data set has splits.",
            cause="no_such_folder",
        )
    else:
        place = matching_files(location, key)
        return DataSource(split, place, place.names, manifest, [])

    if not (names := in_split(place.names, None)):
        raise BadSource(key, f"{location} holds no data file.", READABLE, cause="no_data_file")
    names = _in_preferred_formats(names, split, split_name)
    pinned = _in_preferred_formats(list(manifest.files), split, split_name) if manifest else []
    is_guessed = split_name is None
    split_name = split_name or next((each for each in DEFAULT_SPLITS[split] if in_split(names, each)), None)
    if split_name and not in_split(names, split_name):
        raise BadSource(
            key,
            f"no file or folder in {location} is named for the split {split_name}.",
            f"Its data files include: {', '.join(names[:6])}.",
            cause="no_such_split",
        )
    if not split_name:
        _refuse_mixed_splits(names, split, location, key)
    elif is_guessed and (
        loose := [name for name in names if not any(_is_named_for(name, each) for each in ALL_SPLITS)]
    ):
        named = f"{plural(len(loose), 'file')} named for no split: {', '.join(loose[:4])}"
        reporter.note(f"warning: {key} uses the split {split_name}, and leaves out {named}. A glob can include them.")
    others = sorted(filter(_may_be_data, set(place.names) - set(names)))
    if unread := [name for name in others if FILE_SUFFIX.search(name) and _is_named_for(name, split_name)]:
        reporter.note(
            f"warning: {key} leaves out {plural(len(unread), 'file')} in other formats: {', '.join(unread[:4])}"
        )
    also_pinned = in_split(pinned, split_name) if split_name or split == "train" else []
    names = in_split(names, split_name)
    if isinstance(place, HubRepo):
        place.require_cached([*names, *also_pinned])
        # An evaluation split that is guessed from a part of the files may not be the one that all of them give.
        is_certain = (split == "train" or not is_guessed) and _are_whole_shards(names, split_name)
        if not (place.is_listed or also_pinned or is_certain or set(names) == set(recorded)):
            raise _may_be_incomplete(place, names, split_name, key)
    stems = set(map(_stem, names))
    passed_over = [name for name in in_split(unread, split_name) if _stem(name) not in stems]
    return DataSource(split, place, names, manifest, also_pinned, passed_over)


def _stem(name: str) -> str:
    return posixpath.basename(name).partition(".")[0].lower()


def _are_whole_shards(names: list[str], split_name: str | None) -> bool:
    """Whether the files are laid out as the hub's own splits are, so that their names say how many there are."""
    shards = map(NUMBERED_SHARD.fullmatch, names)
    return all(each and each[1] in (f"{split_name}-", f"data/{split_name}-") for each in shards)


def _may_be_incomplete(repo: HubRepo, names: list[str], split_name: str | None, key: str) -> NoResources:
    folder = repo.fetch(names[0]).parents[names[0].count("/")]
    source = shlex.quote(f"{folder}:{split_name}" if split_name else str(folder))
    return NoResources(
        f"{key}: the hub gave no listing of {repo.repo}, so nothing shows that the {plural(len(names), 'file')} in "
        "its cache would be the whole split.",
        "Run this once where the hub can be reached, with the same HF_HOME. To use the cached files as they are, name "
        f"their folder in place of the data set: {source}",
        cause="unlisted_cache",
    )


def evaluation_source(settings: DataSection, given: str, reporter: Reporter) -> str:
    """Resolves --data. For a folder or data set with splits, picks the evaluation split unless one is named."""
    source = anchor_source("data.eval", given, Path.cwd())
    location, split_name = separate_split(source)
    if location == TINY_DATA:
        return f"{location}:{split_name or 'evaluation'}"
    opened = open_data(settings.model_copy(update={"train": source, "eval": source}), "eval", reporter, "--data")
    if split_name or opened is None or (is_local(location) and not Path(location).is_dir()):
        return source
    return next((f"{location}:{each}" for each in DEFAULT_SPLITS["eval"] if in_split(opened.names, each)), source)


def in_split(names: list[str], split_name: str | None) -> list[str]:
    data = (name for name in names if name.lower().endswith(SUFFIXES) and _may_be_data(name))
    return [name for name in data if _is_named_for(name, split_name)]


def _may_be_data(name: str) -> bool:
    return not (NOT_DATA.search(name) or LOCK_FILE.search(name))


def _in_preferred_formats(names: list[str], split: Split, split_name: str | None) -> list[str]:
    """Leaves out the files in other formats, unless the split has no file in a preferred one."""
    preferred = [name for name in names if name.lower().endswith(PREFERRED_SUFFIXES)]
    if not split_name and any(in_split(names, each) for each in DEFAULT_SPLITS[split]):
        others = [each for each in ALL_SPLITS if each not in DEFAULT_SPLITS[split]]
        if all(any(_is_named_for(name, each) for each in others) for name in in_split(preferred, None)):
            return names  # as with train.jsonl.zst beside test.jsonl
    return preferred if in_split(preferred, split_name) else names


def _is_named_for(name: str, split_name: str | None) -> bool:
    """Whether a file belongs to a split. As on the hub, a whole word must match in its name, or else in a folder's."""
    if not split_name:
        return True
    file_name = name.rpartition("/")[2]
    file_names_a_split = split_name in ALL_SPLITS and any(_has_word(file_name, each) for each in ALL_SPLITS)
    return _has_word(file_name if file_names_a_split else name, split_name)


def _has_word(name: str, word: str) -> bool:
    return bool(re.search(rf"(^|[/._ -]){re.escape(word)}(ing)?(set|data)?([/._ 0-9-]|$)", name, re.IGNORECASE))


def _refuse_mixed_splits(names: list[str], split: Split, location: str, key: str) -> None:
    other: Split = "eval" if split == "train" else "train"
    other_split = sorted({name for word in DEFAULT_SPLITS[other] for name in in_split(names, word)})
    if 0 < len(other_split) < len(names):
        raise BadSource(
            key,
            f"{location} holds {other_split[0]}, which is named for another split, beside other files.",
            "Name the files that you mean, or a glob of them.",
            cause="mixed_splits",
        )


def matching_files(pattern: str, key: str) -> Folder:
    path = Path(pattern)
    if path.is_file():
        return Folder(path.parent, [path.name])
    found = (Path(each) for each in glob.glob(pattern, recursive=True) if not LOCK_FILE.search(each))  # noqa: PTH207
    matches = sorted(filter(Path.is_file, found))
    if not matches:
        raise BadSource(
            key,
            f"{'nothing matches' if glob.has_magic(pattern) else 'there is no file'} {pattern}.",
            "Paths in a recipe are relative to the recipe; on the command line, to the working directory.",
            cause="no_such_file",
        )
    # Names are relative to the last folder before any wildcard. `[[]` is an escaped bracket, not a wildcard.
    literal_parts = takewhile(lambda part: not re.search(r"[\[*?]", re.sub(r"\[[\[*?]\]", "", part)), path.parent.parts)
    root = Path(*matches[0].parts[: len(list(literal_parts))])
    return Folder(root, [match.relative_to(root).as_posix() for match in matches])
