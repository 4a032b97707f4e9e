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

typedef struct {
    const Cache *cache;
    const Batch *batch;
    const float *q;
    float *out;
    i64 heads, window;
    float scale;
    i64 run;  // groups that a thread takes at once
} Job;

// Attends for the rows from `first_row` up to `end_row`. Their groups of queries are cut into numbered runs. Every
// thread walks the whole list, takes the next free run's number from the shared counter `drawn`, and skips the others.
static void attend_rows(const Job *job, i64 first_row, i64 end_row, i64 *drawn) {
    const Batch *batch = job->batch;
    i64 dim = job->cache->dim, group = job->heads / job->cache->heads, together = queries_together(dim);
    i64 index = 0, mine = -1;
    for (i64 request = 0; request < batch->requests; request++) {
        i64 start = max(batch->row_starts[request], first_row);
        i64 total = (min(batch->row_starts[request + 1], end_row) - start) * group;
        for (i64 head = 0; total > 0 && head < job->cache->heads; head++) {
            for (i64 first = 0; first < total; first += together, index++) {
                if (index == (mine + 1) * job->run) mine = __atomic_fetch_add(drawn, 1, __ATOMIC_RELAXED);
                if (index < mine * job->run) continue;
                Context context = {job->cache, batch->pages + batch->page_starts[request], head};
                Query queries[MAX_QUERIES];
                i64 count = min(together, total - first);
                for (i64 i = 0; i < count; i++) {
                    i64 row = start + (first + i) / group, at = row * job->heads + head * group + (first + i) % group;
                    queries[i] = (Query){job->q + at * dim, job->out + at * dim, seen_from(batch, row, job->window)};
                }
                // Zero times a NaN value is not zero. Alone, a query reads only the values that it sees.
                if (!attend_together(&context, queries, count, job->scale))
                    for (i64 i = 0; i < count; i++) attend_together(&context, queries + i, 1, job->scale);
            }
        }
    }
}

bool attend(const Cache *cache, const Batch *batch, const float *q, i64 heads, float scale, i64 window, float *out,
            i64 threads) {
    i64 keys = 0, dim = cache->dim, rows = batch->rows;
    if (!is_valid(cache, batch, window, &keys)) return false;
    i64 first_owned = batch->row_starts[0], end_owned = batch->row_starts[batch->requests];
    for (i64 row = 0; row < rows; row++)
        if (row < first_owned || row >= end_owned) memset(out + row * heads * dim, 0, heads * dim * sizeof *out);

    Job job = {cache, batch, q, out, heads, window, scale, max(1, batch->requests * cache->heads / (8 * threads))};
    i64 slices = shares_by_rows(rows, threads) ? threads : 1, drawn[slices];
    memset(drawn, 0, sizeof drawn);
    // A thread starts with its own slice of the rows, and then helps with the others.
#pragma omp parallel num_threads(team(threads, keys * heads * dim / 2))
    for (i64 turn = 0; turn < slices; turn++) {
        i64 slice = (thread_index() + turn) % slices;
        attend_rows(&job, slice * rows / slices, (slice + 1) * rows / slices, drawn + slice);
    }
    return true;
}
