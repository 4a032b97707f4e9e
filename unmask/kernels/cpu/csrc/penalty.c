// The repetition penalty. Most counts are zero, so adjacent rows of one request share a single scan of theirs.
#include "simd.h"
#include "threads.h"

bool penalize(float *logits, i64 rows, i64 vocabulary, const int32_t *counts, i64 slot_count, const int32_t *slots,
              const float *repetition, i64 threads) {
    i64 active = 0;
    for (i64 row = 0; row < rows; row++) {
        if (slots[row] >= slot_count) return false;
        active += slots[row] >= 0;
    }
#pragma omp parallel for schedule(dynamic) num_threads(team(threads, active * vocabulary / LANES))
    for (i64 first = 0; first < rows; first++) {
        if (slots[first] < 0 || (first && slots[first - 1] == slots[first])) continue;
        const float *own = (const float *)(counts + slots[first] * vocabulary);
        for (i64 i = 0; i < vocabulary; i += LANES) {
            ivec seen = (ivec)load_part(own + i, vocabulary - i, 0) > 0;
            if (!lane_bits(seen)) continue;
            for (i64 row = first; row < rows && slots[row] == slots[first]; row++) {
                float *place = logits + row * vocabulary + i;
                vec x = load_part(place, vocabulary - i, 0);
                store_part(place, vocabulary - i, pick(seen, pick(x < 0, x * repetition[row], x / repetition[row]), x));
            }
        }
    }
    return true;
}
