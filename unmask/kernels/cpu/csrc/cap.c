// The soft cap by itself, for logits processors that have to see capped logits.
#include "distribution.h"
#include "threads.h"

void cap_logits(float *logits, i64 rows, i64 vocabulary, float soft_cap, i64 threads) {
    Distribution d = distribution(0, soft_cap, 1, -INFINITY);
#pragma omp parallel for num_threads(team(threads, (rows - 1) * vocabulary))
    for (i64 row = 0; row < rows; row++) {
        float *own = logits + row * vocabulary;
        for (i64 i = 0; i < vocabulary; i += LANES)
            store_part(own + i, vocabulary - i, capped(&d, load_part(own + i, vocabulary - i, 0)));
    }
}
