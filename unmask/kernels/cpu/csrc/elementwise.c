// Activations and norms as operations of their own.
#include "functions.h"
#include "threads.h"

void activate(const float *x, i64 count, i64 activation, float *out, i64 threads) {
#pragma omp parallel for num_threads(team(threads, count))
    for (i64 i = 0; i < count; i += LANES)
        store_part(out + i, count - i, activated(load_part(x + i, count - i, 0), activation));
}

void rms_norm(const float *x, float *residual, const float *weight, i64 rows, i64 width, float eps, float *out,
              i64 threads) {
#pragma omp parallel for num_threads(team(threads, rows *width / 2))
    for (i64 row = 0; row < rows; row++) {
        const float *source = x + row * width;
        if (residual) {
            float *sum = residual + row * width;
            for (i64 i = 0; i < width; i++) sum[i] += source[i];
            source = sum;
        }
        norm_row(source, weight, width, eps, out + row * width);
    }
}
