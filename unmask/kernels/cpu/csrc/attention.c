// Paged attention with an online softmax.
//
// A *query* is one head of one row. Queries of a request that share a KV head go through its keys together, a chunk at
// a time. Chunks start at multiples of CHUNK whatever the pages and the rows are, and a key outside a query's range
// adds exactly zero, so each query's result is what it would be alone.
#include "functions.h"
#include "threads.h"
#include "tile.h"

enum { CHUNK = 128, MAX_QUERIES = 48, OUTPUT_LINES = 24 * MAX_HEAD_DIM / PANEL };

// One KV head of one request.
typedef struct {
    const Cache *cache;
    const int32_t *pages;
    i64 head;
    float scale;
} Context;

typedef struct {
    const float *q;
    float *out;
    i64 lo, hi;
} Query;

typedef struct {
    i64 lo, hi;
} Range;

// The keys within `bounds` that any of the queries sees. Empty if lo >= hi.
INLINE Range seen_by(const Query *queries, i64 count, Range bounds) {
    Range seen = {bounds.hi, bounds.lo};
    for (i64 i = 0; i < count; i++) {
        i64 lo = max(queries[i].lo, bounds.lo), hi = min(queries[i].hi, bounds.hi);
        if (lo < hi) seen = (Range){min(seen.lo, lo), max(seen.hi, hi)};
    }
    return seen;
}

INLINE i64 page_head(const Context *c, i64 page) { return c->pages[page] * c->cache->heads + c->head; }

// The PANEL keys from `first` on as [dim][stride]: in place if they share a page, or else copied to `spare`.
INLINE const float *key_panel(const Context *c, i64 first, Range seen, float *spare, i64 *stride) {
    i64 size = c->cache->page_size, dim = c->cache->dim;
    if (first % size + PANEL <= size && first / size == max(first, seen.lo) / size) {
        *stride = size;
        return c->cache->keys + page_head(c, first / size) * dim * size + first % size;
    }
    memset(spare, 0, dim * PANEL * sizeof *spare);
    for (i64 key = max(first, seen.lo); key < min(first + PANEL, seen.hi); key++) {
        const float *source = c->cache->keys + page_head(c, key / size) * dim * size + key % size;
        for (i64 i = 0; i < dim; i++) spare[i * PANEL + key - first] = source[i * size];
    }
    *stride = PANEL;
    return spare;
}

// Prefetches `dim` cache lines from each of `ahead` meanwhile.
INLINE void score_tile(int rows, const Query *queries, const float *keys, i64 stride, i64 dim, float *scores,
                       const float *const ahead[2]) {
    const float *q[TILE_ROWS];
    Line sums[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) q[r] = queries[r].q;
    clear_tile(rows, sums);
    for (i64 i = 0; i < dim; i++) {
        __builtin_prefetch(ahead[0] + i * PANEL, 0, 2);
        __builtin_prefetch(ahead[1] + i * PANEL, 0, 2);
        add_products(rows, sums, q, i, load_line(keys + i * stride));
    }
    UNROLL for (int r = 0; r < rows; r++) store_line(scores + r * CHUNK, sums[r]);
}

// Turns a query's scores for the chunk at `base` into weights over `span`, and returns what earlier sums shrink by.
INLINE float soften(float *scores, i64 base, Range span, const Query *query, float scale, float *peak, vec *total) {
    i64 first = (span.lo - base) / LANES * LANES, end = span.hi - base, lo = query->lo - base, hi = query->hi - base;
    vec highest = splat(*peak);
    for (i64 i = first; i < end; i += LANES) {
        vec score = load(scores + i) * scale;
        if (i < lo || i + LANES > hi) score = pick(lanes_between(lo - i, hi - i), score, splat(-INFINITY));
        store(scores + i, score);
        highest = vmax(score, highest);
    }
    float before = *peak, now = *peak = max_lane(highest);
    vec sum = {0};
    for (i64 i = first; i < end; i += LANES) {
        vec weight = vexp(load(scores + i) - now);
        store(scores + i, weight);
        sum += weight;
    }
    vec shrink = vexp(splat(before - now));
    *total = fmadd(*total, shrink, sum);
    return shrink[0];
}

// outputs[r][strip] = outputs[r][strip] * shrink[r] + weights[r][first : end] @ values
INLINE void value_tile(int rows, const float *weights, const float *const *values, i64 first, i64 end, i64 strips,
                       i64 strip_stride, const float *shrink, Line *outputs) {
    const float *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = weights + r * CHUNK;
    for (i64 strip = 0; strip < strips; strip++) {
        Line sums[TILE_ROWS];
        clear_tile(rows, sums);
        for (i64 i = first; i < end; i++) add_products(rows, sums, x, i, load_line(values[i] + strip * strip_stride));
        UNROLL for (int r = 0; r < rows; r++) {
            Line *output = outputs + r * strips + strip;
            output->low = fmadd(output->low, splat(shrink[r]), sums[r].low);
            output->high = fmadd(output->high, splat(shrink[r]), sums[r].high);
        }
    }
}

// Returns whether every result is finite.
static bool attend_together(const Context *c, const Query *queries, i64 count) {
    i64 dim = c->cache->dim, size = c->cache->page_size, strips = ceil_div(dim, PANEL);
    float scores[MAX_QUERIES * CHUNK] __attribute__((aligned(64))), spare[MAX_HEAD_DIM * PANEL], peaks[MAX_QUERIES];
    Line outputs[OUTPUT_LINES];
    vec totals[MAX_QUERIES];
    memset(outputs, 0, count * strips * sizeof *outputs);
    for (i64 i = 0; i < count; i++) peaks[i] = -0x1p127f, totals[i] = splat(0);

    Range all = seen_by(queries, count, (Range){0, INT32_MAX});
    for (i64 base = all.lo / CHUNK * CHUNK; base < all.hi; base += CHUNK) {
        Range chunk = {max(base, all.lo), min(base + CHUNK, all.hi)}, spans[MAX_QUERIES];
        for (i64 i = 0, rows; i < count; i += rows)
            rows = next_tile(count - i), spans[i] = seen_by(queries + i, rows, chunk);

        const float *values[CHUNK];
        for (i64 key = chunk.lo, page = key / size; key < chunk.hi; page++) {
            const float *slots = c->cache->values + page_head(c, page) * strips * size * PANEL;
            for (; key < min((page + 1) * size, chunk.hi); key++) values[key - base] = slots + (key - page * size) * PANEL;
        }

        for (i64 first = chunk.lo / PANEL * PANEL; first < chunk.hi; first += PANEL) {
            i64 stride, next = min(first + PANEL, all.hi - 1) / size;
            const float *keys = key_panel(c, first, chunk, spare, &stride);
            const float *ahead[2] = {c->cache->keys + page_head(c, next) * dim * size, values[max(first, chunk.lo) - base]};
            for (i64 i = 0, rows; i < count; i += rows) {
                rows = next_tile(count - i);
                if (first + PANEL <= spans[i].lo || first >= spans[i].hi) continue;
#define CALL(n) score_tile(n, queries + i, keys, stride, dim, scores + i * CHUNK + first - base, ahead)
                WITH_ROWS(rows, CALL)
#undef CALL
            }
        }

        for (i64 i = 0, rows; i < count; i += rows) {
            rows = next_tile(count - i);
            Range span = spans[i];
            if (span.lo >= span.hi) continue;
            float shrink[TILE_ROWS];
            for (i64 j = i; j < i + rows; j++)
                shrink[j - i] = soften(scores + j * CHUNK, base, span, queries + j, c->scale, peaks + j, totals + j);
#define CALL(n) \
    value_tile(n, scores + i * CHUNK, values, span.lo - base, span.hi - base, strips, size * PANEL, shrink, outputs + i * strips)
            WITH_ROWS(rows, CALL)
#undef CALL
        }
    }

    vec poison = {0};
    for (i64 i = 0; i < count; i++) {
        float inverse = queries[i].lo < queries[i].hi ? 1 / sum_lanes(totals[i]) : 0;
        for (i64 d = 0; d < dim; d += LANES) {
            vec result = load((float *)(outputs + i * strips) + d) * inverse;
            store_part(queries[i].out + d, dim - d, result);
            poison += result - result;
        }
    }
    return sum_lanes(poison) == 0;
}

INLINE i64 lowest_seen(const Batch *batch, i64 row, i64 window) {
    return window ? max(0, batch->anchors[row] - window + 1) : 0;
}

// Checks each page that a row may reach, and sums the rows' ranges into `keys`.
static bool is_valid(const Cache *cache, const Batch *batch, i64 window, i64 *keys) {
    for (i64 request = 0; request < batch->requests; request++) {
        i64 first = batch->row_starts[request], end = batch->row_starts[request + 1], lo = INT32_MAX, hi = 0;
        if (first < 0 || first > end || end > batch->rows) return false;
        for (i64 row = first; row < end; row++) {
            i64 low = lowest_seen(batch, row, window), high = batch->hi[row];
            if (low < high) lo = min(lo, low), hi = max(hi, high), *keys += high - low;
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
    i64 together = min(MAX_QUERIES, OUTPUT_LINES / ceil_div(dim, PANEL) / TILE_ROWS * TILE_ROWS), taken = 0;
    i64 first_owned = batch->row_starts[0], end_owned = batch->row_starts[batch->requests];
    for (i64 row = 0; row < batch->rows; row++)
        if (row < first_owned || row >= end_owned) memset(out + row * heads * dim, 0, heads * dim * sizeof *out);

#pragma omp parallel num_threads(team(threads, keys * heads * dim / 2))
    {
        // Every thread walks the same list of tasks, and does the one whose number it drew.
        i64 task = 0, mine = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
        for (i64 request = 0; request < batch->requests; request++) {
            i64 start = batch->row_starts[request], total = (batch->row_starts[request + 1] - start) * group;
            for (i64 head = 0; head < cache->heads; head++) {
                for (i64 first = 0; first < total; first += together) {
                    if (task++ != mine) continue;
                    Context context = {cache, batch->pages + batch->page_starts[request], head, scale};
                    Query queries[MAX_QUERIES];
                    i64 count = min(together, total - first);
                    for (i64 i = 0; i < count; i++) {
                        i64 row = start + (first + i) / group, at = (row * heads + head * group + (first + i) % group) * dim;
                        queries[i] = (Query){q + at, out + at, lowest_seen(batch, row, window), batch->hi[row]};
                    }
                    // Zero times a NaN value is not zero. Alone, a query reads only the values that it sees.
                    if (!attend_together(&context, queries, count))
                        for (i64 i = 0; i < count; i++) attend_together(&context, queries + i, 1);
                    mine = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
                }
            }
        }
    }
    return true;
}
