// Norms and rotates each head, and writes keys and values to their pages in the layout that attention multiplies.
#include "narrow.h"
#include "threads.h"
#include "tile.h"

static void transform(const float *x, i64 dim, bool norm, const float *weight, float eps, const float *angles, i64 half,
                      float *out) {
    if (norm)
        norm_row(x, weight, dim, eps, out);
    else
        memcpy(out, x, dim * sizeof *x);
    for (i64 i = 0; i < half; i += LANES) {
        i64 left = half - i;
        vec cosine = load_part(angles + i, left, 0), sine = load_part(angles + half + i, left, 0);
        vec first = load_part(out + i, left, 0), second = load_part(out + half + i, left, 0);
        store_part(out + i, left, first * cosine - second * sine);
        store_part(out + half + i, left, second * cosine + first * sine);
    }
}

// A key has one value in each of many cache lines. Stores would wait for those one by one.
INLINE void prefetch_keys(const Cache *cache, i64 slot) {
    i64 size = cache->page_size, lines = cache->heads * cache->dim, bytes = value_bytes(cache->format);
    const uint8_t *keys = cache->keys + (slot / size * lines * size + slot % size) * bytes;
    for (i64 i = 0; i < lines; i++) __builtin_prefetch(keys + i * size * bytes, 1);
}

bool store_kv(const Cache *cache, const Batch *batch, const float *q, i64 q_stride, const float *k, i64 k_stride,
              const float *v, i64 v_stride, i64 heads, const float *rotary, i64 positions, i64 width,
              const float *q_norm, const float *k_norm, i64 v_norm, float eps, float *out, i64 threads) {
    i64 dim = cache->dim, size = cache->page_size, strips = ceil_div(dim, PANEL), bytes = value_bytes(cache->format);
    for (i64 row = 0; row < batch->rows; row++) {
        if (batch->slots[row] >= cache->pages * size) return false;
        if (rotary && (batch->positions[row] < 0 || batch->positions[row] >= positions)) return false;
    }
#pragma omp parallel for num_threads(team(threads, batch->rows *(heads + 8 * cache->heads) * dim))
    for (i64 row = 0; row < batch->rows; row++) {
        if (batch->slots[row] >= 0 && (!row || batch->slots[row] != batch->slots[row - 1] + 1))
            prefetch_keys(cache, batch->slots[row]);
        const float *angles = rotary ? rotary + batch->positions[row] * width : NULL;
        for (i64 h = 0; h < heads; h++)
            transform(q + row * q_stride + h * dim, dim, q_norm, q_norm, eps, angles, width / 2,
                      out + (row * heads + h) * dim);
        if (batch->slots[row] < 0) continue;
        i64 page = batch->slots[row] / size, offset = batch->slots[row] % size;
        for (i64 h = 0; h < cache->heads; h++) {
            float head[MAX_HEAD_DIM];
            uint8_t *keys = cache->keys + ((page * cache->heads + h) * dim * size + offset) * bytes;
            uint8_t *values = cache->values + ((page * cache->heads + h) * strips * size + offset) * PANEL * bytes;
            transform(k + row * k_stride + h * dim, dim, k_norm, k_norm, eps, angles, width / 2, head);
            store_values(cache->format, keys, size, head, dim);
            transform(v + row * v_stride + h * dim, dim, v_norm, NULL, eps, NULL, 0, head);
            for (i64 i = 0; i < dim; i += PANEL) {
                Line strip = load_line_part(head + i, dim - i);
                store_values(cache->format, values + i * size * bytes, 1, (const float *)&strip, PANEL);
            }
        }
    }
    return true;
}
