// Paged attention: checks a batch, and shares its groups of queries among the threads.
#include "attention.h"

#include "threads.h"

INLINE Range seen_from(const Batch *batch, i64 row, i64 window) {
    return (Range){window ? max(0, batch->anchors[row] - window + 1) : 0, batch->hi[row]};
}

// Checks each page that a row may reach, and sums the rows' ranges into `keys`.
static bool is_valid(const Cache *cache, const Batch *batch, i64 window, i64 *keys) {
    for (i64 request = 0; request < batch->requests; request++) {
        i64 first = batch->row_starts[request], end = batch->row_starts[request + 1], lo = INT32_MAX, hi = 0;
        if (first < 0 || first > end || end > batch->rows) return false;
        for (i64 row = first; row < end; row++) {
            Range seen = seen_from(batch, row, window);
            if (seen.lo < seen.hi) lo = min(lo, seen.lo), hi = max(hi, seen.hi), *keys += seen.hi - seen.lo;
        }
        if (!hi) continue;
        i64 table = batch->page_starts[request], pages = ceil_div(hi, cache->page_size);
        if (table < 0 || table + pages > batch->page_entries) return false;
        for (i64 i = table + lo / cache->page_size; i < table + pages; i++)
            if (batch->pages[i] < 0 || batch->pages[i] >= cache->pages) return false;
    }
    return true;
}

bool attend(const Cache *cache, const Batch *batch, const float *q, i64 heads, float scale, i64 window, float *out,
            i64 threads) {
    i64 keys = 0, dim = cache->dim, group = heads / cache->heads;
    if (!is_valid(cache, batch, window, &keys)) return false;
    i64 together = queries_together(dim), run = max(1, batch->requests * cache->heads / (8 * threads)), taken = 0;
    i64 first_owned = batch->row_starts[0], end_owned = batch->row_starts[batch->requests];
    for (i64 row = 0; row < batch->rows; row++)
        if (row < first_owned || row >= end_owned) memset(out + row * heads * dim, 0, heads * dim * sizeof *out);

#pragma omp parallel num_threads(team(threads, keys * heads * dim / 2))
    {
        // Every thread walks the same list of groups, and does those in the runs whose numbers it draws.
        i64 index = 0, mine = -1;
        for (i64 request = 0; request < batch->requests; request++) {
            i64 start = batch->row_starts[request], total = (batch->row_starts[request + 1] - start) * group;
            for (i64 head = 0; head < cache->heads; head++) {
                for (i64 first = 0; first < total; first += together, index++) {
                    if (index == (mine + 1) * run) mine = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
                    if (index < mine * run) continue;
                    Context context = {cache, batch->pages + batch->page_starts[request], head};
                    Query queries[MAX_QUERIES];
                    i64 count = min(together, total - first);
                    for (i64 i = 0; i < count; i++) {
                        i64 row = start + (first + i) / group, at = row * heads + head * group + (first + i) % group;
                        queries[i] = (Query){q + at * dim, out + at * dim, seen_from(batch, row, window)};
                    }
                    // Zero times a NaN value is not zero. Alone, a query reads only the values that it sees.
                    if (!attend_together(&context, queries, count, scale))
                        for (i64 i = 0; i < count; i++) attend_together(&context, queries + i, 1, scale);
                }
            }
        }
    }
    return true;
}
