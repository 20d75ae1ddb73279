"""Which parts of a long run of bytes or values were seen, when blocks arrive in any order and on any thread."""

import bisect
import threading
from dataclasses import dataclass

from zlib_ng import zlib_ng


@dataclass(frozen=True, order=True)
class Span:
    start: int
    stop: int
    crc: int = 0
    """Of the bytes inside, for those who keep one."""

    def followed_by(self, other: Span) -> Span:
        return Span(self.start, other.stop, zlib_ng.crc32_combine(self.crc, other.crc, other.stop - other.start))


class Coverage:
    """Spans that touch are merged, so the record stays small."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._lock = threading.Lock()

    def _first_ending_after(self, position: int) -> int:
        return bisect.bisect_right(self.spans, position, key=lambda span: span.stop)

    def gaps(self, start: int, stop: int) -> list[Span]:
        """The parts of this range that were not seen."""
        gaps = []
        with self._lock:
            index = self._first_ending_after(start)
            while index < len(self.spans) and self.spans[index].start < stop:
                seen = self.spans[index]
                if seen.start > start:
                    gaps.append(Span(start, seen.start))
                start = seen.stop
                index += 1
        if start < stop:
            gaps.append(Span(start, stop))
        return gaps

    def add(self, span: Span) -> None:
        """A span that overlaps a known one is ignored, since a CRC cannot be cut. Its remainder stays a gap."""
        with self._lock:
            first = last = self._first_ending_after(span.start)
            if last < len(self.spans) and self.spans[last].start < span.stop:
                return
            if last < len(self.spans) and self.spans[last].start == span.stop:
                span = span.followed_by(self.spans[last])
                last += 1
            if first > 0 and self.spans[first - 1].stop == span.start:
                first -= 1
                span = self.spans[first].followed_by(span)
            self.spans[first:last] = [span]
