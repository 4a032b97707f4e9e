// Conversions, activations and norms as operations of their own.
#include "narrow.h"
#include "threads.h"

void widen_rows(const uint16_t *x, i64 stride, i64 rows, i64 width, float *out, i64 threads) {
#pragma omp parallel for num_threads(team(threads, rows * width / 4))
    for (i64 row = 0; row < rows; row++)
        for (i64 i = 0; i < width; i++) ((uint32_t *)out)[row * width + i] = (uint32_t)x[row * stride + i] << 16;
}

void narrow(const float *x, i64 count, uint16_t *out, i64 threads) {
    i64 whole = count / LANES * LANES;
#pragma omp parallel for num_threads(team(threads, count / 2))
    for (i64 i = 0; i < whole; i += LANES) store_bfloat16(out + i, load(x + i));
    store_values(BFLOAT16, (uint8_t *)(out + whole), 1, x + whole, count - whole);
}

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
