"""A store's record of `forget` requests, as salted hashes, and the filter that applies it when files are read again.

A request covers the days up to the store's last one at that time, and the files and undated appends that it had.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Self

import numpy as np
import pyarrow as pa

from bigtx.io.fingerprints import HASH_KEYS
from bigtx.io.rows import ReadStatistics
from bigtx.io.salted_hashes import create_salt, hash_text, match_hashes
from bigtx.store.grouping import RecordSource
from bigtx.store.subjects import WORD, SubjectMatcher, extract_key_part
from bigtx.utils.arrays import combine_chunks
from bigtx.utils.jit import Array
from bigtx.utils.serialization import Json

LEFT_OUT_REASON = "entries_forgotten"


@dataclass(frozen=True)
class ErasureRequest:
    """The field names are keys of the manifest."""

    digests: list[str]  # of the subjects
    word_digests: list[str]  # of their words, joined by spaces, where that is another text; for rejected rows
    max_word_count: int
    by_person: bool
    key_index: int | None
    last_day: str | None
    input_digests: list[str]  # of the retention periods, paths and contents that no earlier request lists


@dataclass(frozen=True)
class ErasureFilter:
    """Removes the subjects of some requests from what a reader yields."""

    salt: str
    digests: dict[tuple[str, int | None], set[str]]  # by the records' column, and the part of a composite id
    word_digests: set[str]
    max_word_count: int

    def read(self, reader: RecordSource, statistics: ReadStatistics) -> Iterator[pa.Table]:
        for records in reader(statistics):
            is_forgotten = self._match_records(records)
            statistics.left_out[LEFT_OUT_REASON] += len(combine_chunks(records["items"].filter(is_forgotten)).flatten())
            yield records.filter(~is_forgotten)
        statistics.rejects[:] = [row for row in statistics.rejects if not self._match_words(f"{row[1]} {row[2]}")]

    def _match_records(self, records: pa.Table) -> Array:
        mask = np.zeros(len(records), bool)
        for (column, key_index), digests in self.digests.items():
            if column in records.column_names:  # without --id, rows are numbered after this
                texts = combine_chunks(records[column])
                texts = texts if key_index is None else extract_key_part(texts, key_index)
                mask |= match_hashes(texts, self.salt, digests)
        return mask

    def _match_words(self, text: str) -> bool:
        words = WORD.findall(text)
        return any(
            hash_text(" ".join(words[start : start + length]), self.salt) in self.word_digests
            for start in range(len(words))
            for length in range(1, self.max_word_count + 1)
        )


@dataclass(frozen=True)
class ErasureLog:
    salt: str = field(default_factory=create_salt)
    requests: list[ErasureRequest] = field(default_factory=list)  # oldest first

    def add_request(self, matcher: SubjectMatcher, periods: dict[str, str | None], records: Sequence[Json]) -> Self:
        """Return the log with a request on a store that has these input `records`. `periods` maps names to days."""
        words = {subject: WORD.findall(subject) for subject in matcher.subjects.to_pylist()}
        digests = {hash_text(subject, self.salt) for subject in words}
        word_digests = {hash_text(" ".join(parts), self.salt) for parts in words.values() if parts} - digests
        keys = set(periods)
        for record in records:
            keys.update(_list_path_keys(record), _list_content_keys(record))
        listed = {digest for request in self.requests for digest in request.input_digests}
        days = [*periods.values(), *(request.last_day for request in self.requests)]
        added = ErasureRequest(
            sorted(digests),
            sorted(word_digests),
            max(map(len, words.values())),
            matcher.by_person,
            matcher.key_index,
            max(filter(None, days), default=None),
            sorted({hash_text(key, self.salt) for key in keys} - listed),
        )
        # The new request covers all that earlier ones do, so a cumulative file of ids is saved only once.
        earlier = [
            replace(
                request,
                digests=sorted(set(request.digests) - digests),
                word_digests=sorted(set(request.word_digests) - word_digests),
            )
            if request.by_person == added.by_person and request.key_index in (None, added.key_index)
            else request
            for request in self.requests
        ]
        return replace(self, requests=[*earlier, added])

    def create_filters(self, period_name: str, day: str | None, records: Sequence[Json]) -> list[ErasureFilter | None]:
        """Return the filter for each input that is read into a retention period, or None if no request covers it."""
        request_by_digest = {
            digest: index for index, request in enumerate(self.requests) for digest in request.input_digests
        }

        def find_first_request(keys: list[str]) -> int:
            indexes = (request_by_digest.get(hash_text(key, self.salt), len(self.requests)) for key in keys)
            return min(indexes, default=len(self.requests))

        @cache
        def get_filter(period_index: int, path_index: int, content_index: int) -> ErasureFilter | None:
            """The arguments are the first requests at which the store had an input's period, path and content."""
            requests = []
            for index, request in enumerate(self.requests):
                if day and request.last_day:
                    is_covered = day <= request.last_day or index >= max(path_index, content_index)
                else:
                    is_covered = index >= min(period_index, path_index, content_index)
                if is_covered:
                    requests.append(request)
            return self._create_filter(requests) if requests else None

        return [
            get_filter(*map(find_first_request, ([period_name], _list_path_keys(record), _list_content_keys(record))))
            for record in records
        ]

    def _create_filter(self, requests: list[ErasureRequest]) -> ErasureFilter:
        digests: dict[tuple[str, int | None], set[str]] = defaultdict(set)
        for request in requests:
            for key in [("person", None)] if request.by_person else [("id", None), ("id", request.key_index)]:
                digests[key].update(request.digests)
        word_digests = {digest for request in requests for digest in (*request.digests, *request.word_digests)}
        return ErasureFilter(
            self.salt, dict(digests), word_digests, max(request.max_word_count for request in requests)
        )


def _list_path_keys(record: Json) -> list[str]:
    if "size" not in record:  # a frame
        return []
    return [f"path {record[key]}" for key in ("path", "identity") if key in record]


def _list_content_keys(record: Json) -> list[str]:
    return [f"{key} {record.get('size')} {record[key]}" for key in HASH_KEYS if key in record]


def apply_filter(reader: RecordSource, erasure_filter: ErasureFilter | None) -> RecordSource:
    return partial(erasure_filter.read, reader) if erasure_filter else reader
