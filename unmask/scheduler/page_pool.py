"""A pool of KV pages, with an index of those that can be shared."""

from collections import OrderedDict
from collections.abc import Iterable

from unmask.scheduler.request import PageKey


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
        """Those that come first will be evicted first."""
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
