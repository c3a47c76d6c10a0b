"""Holds the files that the nodes of one run share, in the home and in the mirror if there is one."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import msgspec

from trainsitter.guard import call_with_timeout, guard
from trainsitter.model.json_decoding import decode_optional
from trainsitter.store.buckets import Bucket, Folder
from trainsitter.store.election import BID_LIFETIME

T = TypeVar("T")
_CALL_TIMEOUT = 3.0
_RETRY_PAUSES = (0.1, 0.3, 0.6, 1.0)
_CLAIM_TIMEOUT = BID_LIFETIME + 5


def _is_same_folder(one: Bucket, other: Bucket) -> bool:
    with suppress(OSError):
        return isinstance(one, Folder) and isinstance(other, Folder) and os.path.samefile(one.root, other.root)
    return False


class SharedStore:
    """Reads and writes in every bucket. No call raises or waits long, though a bucket may be down or not shared."""

    def __init__(self, buckets: Sequence[Bucket], run_id: str) -> None:
        self._buckets = buckets
        self._run_id = run_id
        self._overdue: dict[str, threading.Event] = {}
        """For each bucket with a call that timed out, the event that is set when that call ends."""
        self._failing: set[str] = set()

    def _call(self, bucket: Bucket, operation: Callable[[Bucket], T], longest: float = _CALL_TIMEOUT) -> list[T]:
        """Return the result in a list, which is empty after an error or a timeout.

        We wait past the usual timeout, up to `longest`, only while the bucket answers reads.
        """
        overdue = self._overdue.get(bucket.url)
        if overdue is not None and not overdue.is_set():
            return []
        results: list[T] = []
        ended = threading.Event()

        def use_bucket() -> None:
            with guard("using the nodes' shared files"), suppress(OSError):
                results.append(operation(bucket))
            ended.set()

        deadline = time.monotonic() + longest
        with suppress(TimeoutError):
            call_with_timeout(use_bucket, _CALL_TIMEOUT)
        while not ended.is_set() and time.monotonic() < deadline and self._answers_reads(bucket):
            ended.wait(1)
        if not ended.is_set():
            self._overdue[bucket.url] = ended
        return list(results)

    def _answers_reads(self, bucket: Bucket) -> bool:
        return bool(self._call(bucket, lambda same: same.get(self._key("trouble"))))

    def _call_each(
        self, operation: Callable[[Bucket], T], *, until: Callable[[T], bool] = lambda result: False
    ) -> list[T]:
        results: list[T] = []
        for bucket in self._buckets:
            results += self._call(bucket, operation)
            if results and until(results[-1]):
                break
        return results

    def _key(self, name: str) -> str:
        return f"{self._run_id}/{name}" if name in ("run.json", "verdict.json") else f"{self._run_id}/team/{name}"

    def put(self, name: str, value: object = True) -> None:
        data = value if isinstance(value, bytes) else msgspec.json.encode(value)
        self._call_each(lambda bucket: bucket.put(self._key(name), data))

    def _claim_in(self, bucket: Bucket, key: str, data: bytes) -> bool:
        """Claim the key, and try again after an error unless the last claim in this bucket failed at every try."""
        pauses = () if bucket.url in self._failing else _RETRY_PAUSES
        for pause in pauses:
            with suppress(OSError):
                return bucket.claim(key, data)
            time.sleep(pause)
        self._failing.add(bucket.url)
        won = bucket.claim(key, data)
        self._failing.discard(bucket.url)
        return won

    def claim(self, name: str, value: object = True) -> bool:
        """Return whether we won in every bucket that answers. If none does, we cannot have lost, so that is True.

        All nodes ask in the same order and stop at their first loss. So there is one winner as long as one bucket
        answers them all, whichever that is.
        """
        data = value if isinstance(value, bytes) else msgspec.json.encode(value)
        won_in: list[Bucket] = []

        def claim_in(bucket: Bucket) -> bool:
            is_ours = any(_is_same_folder(bucket, other) for other in won_in)
            return is_ours or self._claim_in(bucket, self._key(name), data)

        for bucket in self._buckets:
            if answers := self._call(bucket, claim_in, _CLAIM_TIMEOUT):
                if not answers[0]:
                    return False
                won_in.append(bucket)
        return True

    def offer(self, name: str, data: bytes) -> None:
        """Write to each bucket that does not have the name yet."""
        for bucket in self._buckets:
            self._call(bucket, lambda each: each.claim(self._key(name), data), _CLAIM_TIMEOUT)

    def put_at_home(self, name: str, data: bytes) -> None:
        """Write only to the last bucket, which is the home."""
        self._call(self._buckets[-1], lambda bucket: bucket.put(self._key(name), data))

    def get(self, name: str, kind: type[T]) -> T | None:
        for data in filter(None, self._call_each(lambda bucket: bucket.get(self._key(name)), until=bool)):
            if (value := decode_optional(data, kind)) is not None:
                return value
        return None

    def delete(self, name: str) -> None:
        self._call_each(lambda bucket: bucket.delete(self._key(name)))

    def list(self, folder: str) -> set[str]:
        return {name for names in self._call_each(lambda bucket: bucket.list(self._key(folder))) for name in names}

    def clock_offset(self, folder: str) -> float:
        """Return the seconds to add to our clock to get the store's."""
        self.put(f"{folder}/now")
        written = time.time()
        stamps = self._call_each(lambda bucket: bucket.list(self._key(folder)).get("now"), until=bool)
        return next((stamp - written for stamp in stamps if stamp), 0.0)
