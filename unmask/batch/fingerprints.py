"""Tells a job's output from another job's that has the same ids, by digests of its first answers."""

import json
from collections.abc import Sequence

import xxhash

from unmask.batch.lines import Result

MAX_FINGERPRINTS = 64
Fingerprints = dict[str, str]  # by row number, as text since they are stored in JSON


def new_fingerprints(known: Fingerprints, results: Sequence[Result]) -> Fingerprints:
    """Those of rows that have been done again, and of others while there is room. A failed row has none."""
    answered = {str(result.row): result.line for result in results if result.error is None}
    rows = [row for row in answered if row in known]
    rows += [row for row in answered if row not in known][: max(MAX_FINGERPRINTS - len(known), 0)]
    return {row: _fingerprint(answered[row]) for row in rows}


def may_be_ours(known: Fingerprints, row: int, line: bytes) -> bool:
    """While there is room for more, every answer that the job has written has a fingerprint."""
    return known[str(row)] == _fingerprint(line) if str(row) in known else len(known) >= MAX_FINGERPRINTS


def _fingerprint(line: bytes) -> str:
    """It stays the same if the line is formatted another way, or gains a field."""
    fields = json.loads(line, parse_int=float)
    answer = [fields.get(name) for name in ("text", "usage", "answers", "response")]
    return xxhash.xxh32_hexdigest(json.dumps(answer, sort_keys=True).encode())
