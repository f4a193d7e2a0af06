"""Matches data subjects, the ids or persons to be forgotten, in transaction ids, rejected rows and saved conditions."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from bigtx.io.salted_hashes import hash_value, is_hash_of
from bigtx.io.schema import InputSchema
from bigtx.options.input import CONDITION_PATTERN, Condition
from bigtx.store.store import get_session_users
from bigtx.utils.arrays import (
    TEXT,
    combine_chunks,
    to_numpy,
)
from bigtx.utils.jit import Array
from bigtx.utils.serialization import Json

WORD = re.compile(r"[^\W_]+")
KEY_PART = r"(?:[^|\\]|\\.)*"  # of a composite id, in which a backslash escapes | and itself
CONDITIONS_IN_READ_AS = re.compile(r"only rows where (.*?)\.?$", re.DOTALL)


@dataclass(frozen=True)
class IdSchema:
    """How the transaction ids of a store or a result are composed."""

    key_columns: tuple[str, ...] = ()
    has_sessions: bool = False
    person_column: str | None = None

    @classmethod
    def from_reading(cls, reading: InputSchema) -> Self:
        key_columns = tuple(reading.inferred.keys or reading.options.id_columns)
        return cls(key_columns, bool(reading.options.session_gap), reading.inferred.person)


@dataclass(frozen=True)
class SubjectMatcher:
    """Matches the data subjects of one request in one store or result."""

    subjects: pa.Array
    has_sessions: bool = False
    key_index: int | None = None  # the part of a composite id that is compared, besides the whole id
    by_person: bool = False  # whether `subjects` are values of the `persons` column rather than ids

    def find_subjects(self, ids: pa.Array | pa.ChunkedArray) -> pa.Array:
        """Return the subject that each transaction id belongs to, or null."""
        keys = combine_chunks(ids).cast(TEXT)
        if self.has_sessions:
            keys = get_session_users(keys)
        indices = pc.index_in(keys, self.subjects)
        if self.key_index is not None:
            indices = pc.coalesce(indices, pc.index_in(extract_key_part(keys, self.key_index), self.subjects))
        return self.subjects.take(indices)

    def match_ids(self, ids: pa.Array | pa.ChunkedArray) -> Array:
        return to_numpy(self.find_subjects(ids).is_valid(), bool)

    def is_subject(self, text: str) -> bool:
        return text in self._subject_set

    def should_keep_rejected_row(self, row: Json) -> bool:
        """Return False if the row has all words of a subject. It was not parsed, so its cells are unknown."""
        text = " ".join(str(row.get(key, "")) for key in ("id", "cause", "text"))
        words = set(WORD.findall(text))
        candidates = (candidate for word in ("", *words) for candidate in self._subjects_by_word.get(word, []))
        return not any(words.issuperset(required) if required else subject in text for subject, required in candidates)

    @cached_property
    def _subject_set(self) -> set[str]:
        return set(self.subjects.to_pylist())

    @cached_property
    def _subjects_by_word(self) -> dict[str, list[tuple[str, list[str]]]]:
        """Each subject with its words, indexed by the most selective one: the longest with a digit, if any."""
        index = defaultdict(list)
        for subject in self.subjects.to_pylist():
            words = WORD.findall(subject)
            key = max(reversed(words), key=lambda word: (not word.isalpha(), len(word)), default="")
            index[key].append((subject, words))
        return index


def extract_key_part(keys: pa.Array, key_index: int) -> pa.Array:
    """Return one unescaped part of each composite id, or null where the id has fewer parts."""
    pattern = rf"(?s)^(?:{KEY_PART}\|){{{key_index}}}(?P<part>{KEY_PART})"
    parts = pc.struct_field(pc.extract_regex(keys, pattern), "part")
    return pc.replace_substring_regex(parts, r"\\(.)", r"\1")


def hash_conditions(document: Json, is_subject: Callable[[str], bool], id_schema: IdSchema | None) -> Json:
    """Return a summary or a saved input schema in which each --where has a subject's salted hash in its place.

    The condition goes on matching the subject. Without `id_schema`, every column may be one of ids.
    """
    option_keys = [key for key in ("options", "input_options") if (document.get(key) or {}).get("where")]
    texts = [text for key in option_keys for text in document[key]["where"]]
    if match := CONDITIONS_IN_READ_AS.search(document.get("read_as") or ""):  # all that a result of a store records
        texts += filter(CONDITION_PATTERN.fullmatch, re.split(r" and |; ", match[1]))
    replacements = {}
    for text in texts:
        condition = Condition.from_expression(text)
        if is_subject(condition.value) and _can_compare_ids(condition, id_schema):
            replacements[text] = f"{condition.column}{condition.operator}{hash_value(condition.value)}"
    if not replacements:
        return document
    document = dict(document)
    for key in option_keys:
        document[key] = document[key] | {"where": [replacements.get(text, text) for text in document[key]["where"]]}
    if document.get("read_as"):
        pattern = rf"(?<= )(?:{'|'.join(map(re.escape, replacements))})(?= and |; |\.$)"
        document["read_as"] = re.sub(pattern, lambda match: replacements[match[0]], document["read_as"])
    if "command_line" in document:
        words = shlex.split(document["command_line"])
        document["command_line"] = shlex.join(replacements.get(word, word) for word in words)
    return document


def rehash_conditions(summary: Json, saved: InputSchema) -> Json:
    """Hash the ids that a later command gives in clear, where the `saved` conditions have their hashes."""
    hashed_values = [condition.value for condition in saved.options.conditions]
    return hash_conditions(
        summary, lambda value: any(is_hash_of(hashed, value) for hashed in hashed_values), IdSchema.from_reading(saved)
    )


def _can_compare_ids(condition: Condition, id_schema: IdSchema | None) -> bool:
    """A number or a time is an id only in a column of ids: `quantity!=0` has nothing to do with the id 0."""
    if condition.is_ordering:
        return False
    if id_schema is None or condition.kind == "text" or condition.column.isdecimal():
        return True
    id_columns = (*id_schema.key_columns, id_schema.person_column or "")
    return condition.column.casefold() in map(str.casefold, id_columns)
