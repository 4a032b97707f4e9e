// Attention's unit of work. A *query* is one head of one row; those of a request that share a KV head go together.
#pragma once

#include "tile.h"

enum { MAX_QUERIES = 48, OUTPUT_LINES = 24 * MAX_HEAD_DIM / PANEL };

// Positions. Empty if lo >= hi.
typedef struct {
    i64 lo, hi;
} Range;

// One KV head of one request.
typedef struct {
    const Cache *cache;
    const int32_t *pages;
    i64 head;
} Context;

typedef struct {
    const float *q;
    float *out;
    Range sees;
} Query;

INLINE i64 queries_together(i64 dim) {
    return min(MAX_QUERIES, OUTPUT_LINES / ceil_div(dim, PANEL) / TILE_ROWS * TILE_ROWS);
}

// Returns whether every result is finite. A NaN among the values that one query sees may reach the others.
bool attend_together(const Context *c, const Query *queries, i64 count, float scale);
