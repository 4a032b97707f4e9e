"""Hands out KV pages to requests, and shares them through a prefix cache."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from math import lcm

from xxhash import xxh3_128_digest

from unmask.scheduler.request import PageKey, Request


class PagePool:
    """Every page is in exactly one state: free, held by requests, or cached (indexed, and held by none)."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.free = list(reversed(range(num_pages)))  # a stack, so that the same memory is used again
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders = [0] * num_pages
        self.index: dict[bytes, int] = {}
        self.key_of: dict[int, PageKey] = {}

    @property
    def available(self) -> int:
        return len(self.free) + len(self.cached)

    def find(self, key: PageKey) -> int | None:
        page = self.index.get(key.digest)
        return page if page is not None and self.key_of[page].content == key.content else None

    def has_room(self, hits: list[int], fresh: int) -> bool:
        """Whether `fresh` pages are left once the hits are held."""
        return fresh + sum(page in self.cached for page in hits) <= self.available

    def hold(self, hits: list[int]) -> list[int]:
        for page in hits:
            self.cached.pop(page, None)
            self.holders[page] += 1
        return hits

    def allocate(self, count: int) -> list[int]:
        pages = []
        for _ in range(count):
            pages.append(page := self.free.pop() if self.free else self._evict())
            self.holders[page] = 1
        return pages

    def share(self, page: int, key: PageKey) -> None:
        """Indexes a page that nothing will write again, unless an equal one is indexed already."""
        if self.index.setdefault(key.digest, page) == page:
            self.key_of[page] = key

    def drop(self, pages: Iterable[int]) -> None:
        """Lets go of pages. Of those that stay cached, the first given are evicted first."""
        for page in pages:
            self.holders[page] -= 1
            if self.holders[page] == 0 and page in self.key_of:
                self.cached[page] = None
            elif self.holders[page] == 0:
                self.free.append(page)

    def forget(self) -> None:
        """Empties the prefix cache of the pages that no request holds."""
        while self.cached:
            self.free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self.cached.popitem(last=False)
        del self.index[self.key_of.pop(page).digest]
        return page


class PageManager(PagePool):
    """Gives requests their pages. The pool that it inherits is that of the full-attention layers.

    Sliding-window layers have a second pool, in which a request holds only the pages that its rows can still see. A
    page that leaves the window stays cached until its memory is needed, so a shorter prefix can still be a hit.
    """

    def __init__(
        self, num_pages: int, page_size: int, prefix_caching: bool = True, window: int = 0, sliding_pages: int = 0
    ) -> None:
        super().__init__(num_pages)
        self.page_size = page_size
        self.prefix_caching = prefix_caching
        self.window = window  # 0 if no layer slides
        self.sliding = PagePool(sliding_pages)

    @property
    def slots(self) -> int:
        return self.num_pages * self.page_size

    @property
    def usage(self) -> float:
        """The share that requests hold of whichever pool is fuller."""
        return max(1 - pool.available / pool.num_pages for pool in (self, self.sliding) if pool.num_pages)

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def wanted_keys(self, request: Request) -> list[PageKey]:
        """The keys of the pages that the request could take from the cache."""
        if not (self.prefix_caching and request.reads_prefix_cache):
            return []
        count = min(request.plan.window_start, request.plan.shareable) // self.page_size
        count -= count % self._pages_per_grain(request)
        return self._keys(request, count)[:count]

    def match(self, request: Request, keys: list[PageKey]) -> int:
        """How many of `keys` are hits. The sliding layers need only the pages within the window at the hits' end."""
        hits, run, together = 0, 0, self._pages_per_grain(request)
        for count, key in enumerate(keys, 1):
            if self.find(key) is None:
                break
            run = 0 if self.sliding.find(key) is None else run + 1
            visible = not self.window or count - run <= self._first_visible(request, count * self.page_size)
            if visible and not count % together:
                hits = count
        return hits

    def admit(self, request: Request, hits: int, end: int) -> bool:
        """Gives a request that holds nothing its hits, and pages to run its rows up to `end`. All or nothing."""
        keys, start = request.keys[:hits], hits * self.page_size
        own = [self.index[key.digest] for key in keys]
        if not self.has_room(own, self.pages_for(len(request.plan.tokens)) - hits):
            return False
        if self.window:
            first = self._first_visible(request, start)
            visible = [self.sliding.index[key.digest] for key in keys[first:]]
            if not self.sliding.has_room(visible, self.pages_for(end) - hits):
                return False
            request.sliding_pages.extend([0] * first + self.sliding.hold(visible))
            request.first_sliding_page = first
        request.pages.extend(self.hold(own))
        request.num_cached_pages, request.num_computed_tokens = hits, start
        return self.grow(request) and self.grow_sliding(request, end)

    def grow(self, request: Request) -> bool:
        """Makes the request's pages cover its plan. All or nothing."""
        return _extend(request.pages, self.pages_for(len(request.plan.tokens)), self)

    def grow_sliding(self, request: Request, end: int) -> bool:
        """Makes its sliding pages reach `end`. They come a chunk at a time, so a long prompt never holds them all."""
        return not self.window or _extend(request.sliding_pages, self.pages_for(end), self.sliding)

    def publish(self, request: Request, end: int) -> None:
        """Notes that the KV before `end` is final: shares its whole pages, and frees those that left the window."""
        count = end // self.page_size
        if count > request.num_cached_pages and self.prefix_caching:
            keys = self._keys(request, count)
            for number in range(request.num_cached_pages, count):
                self.share(request.pages[number], keys[number])
                if self.window:
                    self.sliding.share(request.sliding_pages[number], keys[number])
            request.num_cached_pages = count
        if self.window and (first := self._first_visible(request, end)) > request.first_sliding_page:
            self.sliding.drop(request.sliding_pages[request.first_sliding_page : first])
            request.first_sliding_page = first

    def release(self, request: Request) -> None:
        self.drop(reversed(request.pages))  # the tail is evicted first, since it is useless without the head
        self.sliding.drop(reversed(request.sliding_pages[request.first_sliding_page :]))
        del request.pages[:], request.sliding_pages[:]
        request.num_cached_pages = request.num_computed_tokens = request.first_sliding_page = 0
        request.num_sent_pages = request.num_sent_sliding_pages = 0

    def forget(self) -> None:
        super().forget()
        self.sliding.forget()

    def _pages_per_grain(self, request: Request) -> int:
        """A hit must be a multiple of so many pages."""
        return lcm(request.plan.layout.grain, self.page_size) // self.page_size

    def _first_visible(self, request: Request, position: int) -> int:
        """The number of the first page that any row from `position` on sees in a sliding layer."""
        return max(0, request.plan.layout.anchor(position) - self.window + 1) // self.page_size

    def _keys(self, request: Request, count: int) -> list[PageKey]:
        """Extends the request's keys to `count` pages, whose tokens must all be final."""
        keys, layout, tokens = request.keys, request.plan.layout, request.plan.tokens
        for start in range(len(keys) * self.page_size, count * self.page_size, self.page_size):
            parent = keys[-1].digest if keys else ascii((layout.block, layout.offset, request.cache_salt)).encode()
            # A page's KV depends on every token that its rows see, which can be past the page's end.
            end = layout.reach(start + self.page_size - 1)
            spans = [span for span in layout.spans if span.start < end and span.end > start] if layout.spans else ()
            content = parent + (repr(spans).encode() if spans else b"[]") + array("I", tokens[start:end]).tobytes()
            keys.append(PageKey(xxh3_128_digest(content), content))
        return keys


def _extend(table: "array[int]", length: int, pool: PagePool) -> bool:
    missing = length - len(table)
    if missing > pool.available:
        return False
    table.extend(pool.allocate(missing))
    return True
