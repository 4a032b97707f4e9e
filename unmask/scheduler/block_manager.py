"""Hands out KV pages, and shares the final ones through a prefix cache."""

from array import array
from collections import OrderedDict

from xxhash import xxh3_128_digest

from unmask.scheduler.request import PageKey, Request


class BlockManager:
    """Every page is in exactly one state: free, held by requests, or cached (indexed, and held by none)."""

    def __init__(self, num_pages: int, page_size: int, prefix_caching: bool = True) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.prefix_caching = prefix_caching
        self.free = list(reversed(range(num_pages)))  # a stack, so that the same memory is used again
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders = [0] * num_pages
        self.index: dict[bytes, int] = {}
        self.key_of: dict[int, PageKey] = {}

    @property
    def slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def reusable(self, request: Request) -> list[PageKey]:
        """The keys of the pages that the request could take from the cache."""
        if not (self.prefix_caching and request.reads_prefix_cache):
            return []
        count = request.plan.needed // self.page_size
        return self._keys(request, count)[:count]

    def match(self, keys: list[PageKey]) -> list[int]:
        """The pages that hold the longest prefix of `keys`."""
        hits = []
        for key in keys:
            page = self.index.get(key.digest)
            if page is None or self.key_of[page].content != key.content:
                break
            hits.append(page)
        return hits

    def admit(self, request: Request, hits: list[int]) -> bool:
        """Gives a request that holds nothing its hits, and pages for the rest of its plan. All or nothing."""
        fresh = self.pages_for(len(request.plan.tokens)) - len(hits)
        if fresh + sum(page in self.cached for page in hits) > self.available:
            return False
        for page in hits:
            self.cached.pop(page, None)
            self.holders[page] += 1
        request.pages.extend(hits)
        request.num_cached_pages = len(hits)
        request.num_computed_tokens = len(hits) * self.page_size
        return self.grow(request)

    def grow(self, request: Request) -> bool:
        """Makes the request's pages cover its plan. All or nothing."""
        missing = self.pages_for(len(request.plan.tokens)) - len(request.pages)
        if missing <= 0:
            return True
        if missing > self.available:
            return False
        for _ in range(missing):
            page = self.free.pop() if self.free else self._evict()
            self.holders[page] = 1
            request.pages.append(page)
        return True

    def publish(self, request: Request) -> None:
        """Indexes the request's pages that have become wholly final. Nothing writes to them again."""
        count = request.num_computed_tokens // self.page_size
        if count == request.num_cached_pages or not self.prefix_caching:
            return
        keys = self._keys(request, count)
        for number in range(request.num_cached_pages, count):
            key, page = keys[number], request.pages[number]
            if self.index.setdefault(key.digest, page) == page:
                self.key_of[page] = key
        request.num_cached_pages = count

    def release(self, request: Request) -> None:
        for page in reversed(request.pages):  # the tail is evicted first: it is useless without the head
            self.holders[page] -= 1
            if self.holders[page] == 0 and page in self.key_of:
                self.cached[page] = None
            elif self.holders[page] == 0:
                self.free.append(page)
        del request.pages[:]
        request.num_cached_pages = request.num_computed_tokens = 0

    def forget(self) -> None:
        """Empties the prefix cache of the pages that no request holds."""
        while self.cached:
            self.free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self.cached.popitem(last=False)
        del self.index[self.key_of.pop(page).digest]
        return page

    def _keys(self, request: Request, count: int) -> list[PageKey]:
        """Extends the request's keys to `count` pages, all of them before `frozen`."""
        keys, layout = request.keys, request.plan.layout
        for start in range(len(keys) * self.page_size, count * self.page_size, self.page_size):
            parent = keys[-1].digest if keys else ascii((layout.block, layout.offset, request.cache_salt)).encode()
            # A page's KV depends on every token that its rows see, which can be past the page's end.
            end = layout.reach(start + self.page_size - 1)
            spans = [span for span in layout.spans if span.start < end and span.end > start]
            content = parent + repr(spans).encode() + array("i", request.plan.tokens[start:end]).tobytes()
            keys.append(PageKey(xxh3_128_digest(content), content))
        return keys
