// Takes a group of queries through their keys a chunk at a time, with an online softmax.
//
// Chunks start at multiples of CHUNK whatever the pages and the rows are, and a key outside a query's range adds
// exactly zero, so each query's result is what it would be alone.
#include "attention.h"
#include "functions.h"

enum {
    CHUNK = 256,
    PAGE = 16,                  // the page size that prefetching is laid out for
    STREAMS = 2 * PANEL / PAGE  // a panel's pages of keys and of values
};

// The keys within `bounds` that any of the queries sees.
INLINE Range seen_by(const Query *queries, i64 count, Range bounds) {
    Range seen = {bounds.hi, bounds.lo};
    for (i64 i = 0; i < count; i++) {
        i64 lo = max(queries[i].sees.lo, bounds.lo), hi = min(queries[i].sees.hi, bounds.hi);
        if (lo < hi) seen = (Range){min(seen.lo, lo), max(seen.hi, hi)};
    }
    return seen;
}

INLINE i64 page_head(const Context *c, i64 page) { return c->pages[page] * c->cache->heads + c->head; }

// Fills in where the values of the chunk at `base` have their first strip.
INLINE void find_values(const Context *c, i64 base, Range chunk, const float **values) {
    i64 size = c->cache->page_size, strips = ceil_div(c->cache->dim, PANEL);
    for (i64 key = chunk.lo, page = key / size; key < chunk.hi; page++) {
        const float *slots = c->cache->values + page_head(c, page) * strips * size * PANEL;
        for (; key < min((page + 1) * size, chunk.hi); key++) values[key - base] = slots + (key - page * size) * PANEL;
    }
}

// The PANEL keys from some position on, as two halves of [dim][stride].
typedef struct {
    const float *low, *high;
    i64 stride;
} Keys;

INLINE const float *key_at(const Context *c, i64 key) {
    i64 size = c->cache->page_size;
    return c->cache->keys + page_head(c, key / size) * c->cache->dim * size + key % size;
}

// In place if no half can straddle two pages, or else copied to `spare`. A half that is not seen repeats the other.
INLINE Keys key_panel(const Context *c, i64 first, Range seen, float *spare) {
    i64 size = c->cache->page_size, dim = c->cache->dim, middle = first + LANES;
    if (size % LANES == 0)
        return (Keys){key_at(c, middle > seen.lo ? first : middle), key_at(c, middle < seen.hi ? middle : first), size};
    memset(spare, 0, dim * PANEL * sizeof *spare);
    for (i64 key = max(first, seen.lo); key < min(first + PANEL, seen.hi); key++) {
        const float *source = key_at(c, key);
        for (i64 i = 0; i < dim; i++) spare[i * PANEL + key - first] = source[i * size];
    }
    return (Keys){spare, spare + LANES, PANEL};
}

// Meanwhile it prefetches from each of `ahead`, `pace` floats per dimension.
INLINE void score_tile(int rows, const Query *queries, Keys keys, i64 dim, float *scores,
                       const float *const ahead[STREAMS], i64 pace) {
    const float *q[TILE_ROWS];
    Line sums[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++)
        q[r] = queries[r].q;
    clear_tile(rows, sums);
    for (i64 i = 0; i < dim; i++) {
        UNROLL for (int s = 0; s < STREAMS; s++)
            __builtin_prefetch(ahead[s] + i * pace, 0, 2);
        add_products(rows, sums, q, i, (Line){load(keys.low + i * keys.stride), load(keys.high + i * keys.stride)});
    }
    UNROLL for (int r = 0; r < rows; r++)
        store_line(scores + r * CHUNK, sums[r]);
}

// Turns a query's scores for the chunk at `base` into weights over `span`, and returns what earlier sums shrink by.
INLINE float soften(float *scores, i64 base, Range span, Range sees, float scale, float *peak, vec *total) {
    i64 first = (span.lo - base) / LANES * LANES, end = span.hi - base, lo = sees.lo - base, hi = sees.hi - base;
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
    UNROLL for (int r = 0; r < rows; r++)
        x[r] = weights + r * CHUNK;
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

bool attend_together(const Context *c, const Query *queries, i64 count, float scale) {
    i64 dim = c->cache->dim, size = c->cache->page_size, strips = ceil_div(dim, PANEL);
    i64 pace = ceil_div(PAGE, ceil_div(count, TILE_ROWS));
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
        find_values(c, base, chunk, values);

        for (i64 first = chunk.lo / PANEL * PANEL; first < chunk.hi; first += PANEL) {
            Keys keys = key_panel(c, first, chunk, spare);
            // The tiles share out the prefetching of the next keys and of these keys' values.
            const float *ahead[STREAMS];
            for (i64 s = 0, key = first; s < STREAMS; s += 2, key += PAGE) {
                ahead[s] = c->cache->keys + page_head(c, min(max(key + PANEL, all.lo), all.hi - 1) / size) * dim * size;
                ahead[s + 1] = values[min(max(key, chunk.lo), chunk.hi - 1) - base];
            }
            for (i64 i = 0, rows; i < count; i += rows) {
                rows = next_tile(count - i);
                if (first + PANEL <= spans[i].lo || first >= spans[i].hi) continue;
#define CALL(n) score_tile(n, queries + i, keys, dim, scores + i * CHUNK + first - base, ahead, pace)
                WITH_ROWS(rows, CALL)
#undef CALL
                for (int s = 0; s < STREAMS; s++) ahead[s] += dim * pace;
            }
        }

        for (i64 i = 0, rows; i < count; i += rows) {
            rows = next_tile(count - i);
            Range span = spans[i];
            if (span.lo >= span.hi) continue;
            float shrink[TILE_ROWS];
            for (i64 j = i; j < i + rows; j++)
                shrink[j - i] = soften(scores + j * CHUNK, base, span, queries[j].sees, scale, peaks + j, totals + j);
            i64 first = span.lo - base, end = span.hi - base;
#define CALL(n) \
    value_tile(n, scores + i * CHUNK, values, first, end, strips, size * PANEL, shrink, outputs + i * strips)
            WITH_ROWS(rows, CALL)
#undef CALL
        }
    }

    vec poison = {0};
    for (i64 i = 0; i < count; i++) {
        float inverse = queries[i].sees.lo < queries[i].sees.hi ? 1 / sum_lanes(totals[i]) : 0;
        for (i64 d = 0; d < dim; d += LANES) {
            vec result = load((float *)(outputs + i * strips) + d) * inverse;
            store_part(queries[i].out + d, dim - d, result);
            poison += result - result;
        }
    }
    return sum_lanes(poison) == 0;
}
