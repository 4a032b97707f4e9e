// Takes a group of queries through their keys a chunk at a time, with an online softmax.
//
// Chunks start at multiples of CHUNK whatever the pages and the rows are, and a key outside a query's range adds
// exactly zero, so each query's result is what it would be alone.
#include "attention.h"
#include "narrow.h"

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
INLINE void find_values(int format, const Context *c, i64 base, Range chunk, const uint8_t **values) {
    i64 size = c->cache->page_size, strips = ceil_div(c->cache->dim, PANEL), strip = PANEL * value_bytes(format);
    for (i64 key = chunk.lo, page = key / size; key < chunk.hi; page++) {
        const uint8_t *slots = c->cache->values + page_head(c, page) * strips * size * strip;
        for (; key < min((page + 1) * size, chunk.hi); key++) values[key - base] = slots + (key - page * size) * strip;
    }
}

// The PANEL keys from some position on, as two halves of [dim][stride].
typedef struct {
    const uint8_t *low, *high;
    i64 stride;  // in bytes
} Keys;

INLINE const uint8_t *key_at(int format, const Context *c, i64 key) {
    i64 size = c->cache->page_size;
    return c->cache->keys + (page_head(c, key / size) * c->cache->dim * size + key % size) * value_bytes(format);
}

// In place if no half can straddle two pages, or else copied to `spare`. A half that is not seen repeats the other.
INLINE Keys key_panel(int format, const Context *c, i64 first, Range seen, uint8_t *spare) {
    i64 size = c->cache->page_size, dim = c->cache->dim, middle = first + LANES, bytes = value_bytes(format);
    if (size % LANES == 0)
        return (Keys){key_at(format, c, middle > seen.lo ? first : middle),
                      key_at(format, c, middle < seen.hi ? middle : first), size * bytes};
    memset(spare, 0, dim * PANEL * bytes);
    for (i64 key = max(first, seen.lo); key < min(first + PANEL, seen.hi); key++) {
        const uint8_t *source = key_at(format, c, key);
        for (i64 i = 0; i < dim; i++)
            memcpy(spare + (i * PANEL + key - first) * bytes, source + i * size * bytes, bytes);
    }
    return (Keys){spare, spare + LANES * bytes, PANEL * bytes};
}

// Meanwhile it prefetches from each of `ahead`, `pace` bytes per dimension.
INLINE void score_tile(int format, int rows, const Query *queries, Keys keys, i64 dim, float *scores, int streams,
                       const uint8_t *const *ahead, i64 pace) {
    const float *q[TILE_ROWS];
    Line sums[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++)
        q[r] = queries[r].q;
    clear_tile(rows, sums);
    for (i64 i = 0; i < dim; i++) {
        UNROLL for (int s = 0; s < streams; s++)
            __builtin_prefetch(ahead[s] + i * pace, 0, 2);
        i64 at = i * keys.stride;
        add_products(rows, sums, q, i, (Line){load_values(format, keys.low + at), load_values(format, keys.high + at)});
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
        vec weight = bounded_exp(vmax(splat(-88), load(scores + i) - now));
        store(scores + i, weight);
        sum += weight;
    }
    vec shrink = vexp(splat(before - now));
    *total = fmadd(*total, shrink, sum);
    return shrink[0];
}

// outputs[r][strip] = outputs[r][strip] * shrink[r] + weights[r][first : end] @ values
INLINE void value_tile(int format, int rows, const float *weights, const uint8_t *const *values, i64 first, i64 end,
                       i64 strips, i64 page_size, const float *shrink, Line *outputs) {
    i64 half = LANES * value_bytes(format);
    const float *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++)
        x[r] = weights + r * CHUNK;
    for (i64 strip = 0; strip < strips; strip++) {
        Line sums[TILE_ROWS];
        clear_tile(rows, sums);
        for (i64 i = first; i < end; i++) {
            const uint8_t *low = values[i] + strip * page_size * 2 * half;
            add_products(rows, sums, x, i, (Line){load_values(format, low), load_values(format, low + half)});
        }
        UNROLL for (int r = 0; r < rows; r++) {
            Line *output = outputs + r * strips + strip;
            output->low = fmadd(output->low, splat(shrink[r]), sums[r].low);
            output->high = fmadd(output->high, splat(shrink[r]), sums[r].high);
        }
    }
}

INLINE bool attend_in(int format, const Context *c, const Query *queries, i64 count, float scale) {
    i64 dim = c->cache->dim, size = c->cache->page_size, strips = ceil_div(dim, PANEL);
    i64 pace = ceil_div(PAGE, ceil_div(count, TILE_ROWS)) * value_bytes(format);
    float scores[MAX_QUERIES * CHUNK] __attribute__((aligned(64))), peaks[MAX_QUERIES];
    uint8_t spare[MAX_HEAD_DIM * sizeof(Line)];
    Line outputs[OUTPUT_LINES];
    vec totals[MAX_QUERIES];
    memset(outputs, 0, count * strips * sizeof *outputs);
    for (i64 i = 0; i < count; i++) peaks[i] = -0x1p127f, totals[i] = splat(0);

    Range all = seen_by(queries, count, (Range){0, INT32_MAX});
    for (i64 base = all.lo / CHUNK * CHUNK; base < all.hi; base += CHUNK) {
        Range chunk = {max(base, all.lo), min(base + CHUNK, all.hi)}, spans[MAX_QUERIES];
        for (i64 i = 0, rows; i < count; i += rows)
            rows = next_tile(count - i), spans[i] = seen_by(queries + i, rows, chunk);

        const uint8_t *values[CHUNK];
        find_values(format, c, base, chunk, values);

        for (i64 first = chunk.lo / PANEL * PANEL; first < chunk.hi; first += PANEL) {
            Keys keys = key_panel(format, c, first, chunk, spare);
            // The tiles share out the prefetching of the next keys and of these keys' values.
            const uint8_t *ahead[STREAMS];
            for (i64 s = 0, key = first; s < STREAMS; s += 2, key += PAGE) {
                i64 next = page_head(c, min(max(key + PANEL, all.lo), all.hi - 1) / size);
                ahead[s] = c->cache->keys + next * dim * size * value_bytes(format);
                ahead[s + 1] = values[min(max(key, chunk.lo), chunk.hi - 1) - base];
            }
            for (i64 i = 0, rows; i < count; i += rows) {
                rows = next_tile(count - i);
                if (first + PANEL <= spans[i].lo || first >= spans[i].hi) continue;
                float *own = scores + i * CHUNK + first - base;
                // With at least as many whole tiles as streams, a tile prefetches just one, which saves registers.
                if (count >= STREAMS * TILE_ROWS && rows == TILE_ROWS) {
                    const uint8_t **stream = ahead + i / TILE_ROWS % STREAMS;
                    score_tile(format, TILE_ROWS, queries + i, keys, dim, own, 1, stream, PAGE * value_bytes(format));
                    continue;
                }
#define CALL(n) score_tile(format, n, queries + i, keys, dim, own, STREAMS, ahead, pace)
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
    value_tile(format, n, scores + i * CHUNK, values, first, end, strips, size, shrink, outputs + i * strips)
            WITH_ROWS(rows, CALL)
#undef CALL
        }
    }

    vec poison = {0};
    for (i64 i = 0; i < count; i++) {
        float inverse = queries[i].sees.lo < queries[i].sees.hi ? value_gain(format) / sum_lanes(totals[i]) : 0;
        for (i64 d = 0; d < dim; d += LANES) {
            vec result = load((float *)(outputs + i * strips) + d) * inverse;
            store_part(queries[i].out + d, dim - d, result);
            poison += result - result;
        }
    }
    return sum_lanes(poison) == 0;
}

// A function each, so that they do not share one's registers.
#define ATTEND_IN(f)                                                                                               \
    static __attribute__((noinline)) bool in_##f(const Context *c, const Query *queries, i64 count, float scale) { \
        return attend_in(f, c, queries, count, scale * value_gain(f));                                             \
    }
ATTEND_IN(FLOAT32)
ATTEND_IN(BFLOAT16)
ATTEND_IN(FP8)

bool attend_together(const Context *c, const Query *queries, i64 count, float scale) {
    i64 format = c->cache->format;
    return (format == FLOAT32 ? in_FLOAT32 : format == BFLOAT16 ? in_BFLOAT16 : in_FP8)(c, queries, count, scale);
}
