// Checks the integer products against plain sums, where there is no Python. From a checkout:
//
//   aarch64-linux-gnu-gcc -O2 -static -march=armv8.2-a+dotprod bench/cpu_kernels/arm_check.c unmask/kernels/cpu/csrc/*.c -lm
//   qemu-aarch64 a.out
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../unmask/kernels/cpu/csrc/api.h"

enum { ROWS = 70, OUT = 64, IN = 1088 };
static const float MAGNITUDES[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
static uint8_t data[OUT * IN], codes[OUT * IN], groups[OUT * IN / 16], packed[ROWS * IN * 3];
static float ones[OUT], row_scales[OUT], x[ROWS][IN], out[ROWS][OUT], alone[OUT];

static double value(i64 format, int output, int input) {
    int at = output * IN + input, code = codes[at / 2] >> at % 2 * 4 & 15, scale = groups[at / 16];
    if (format == INT8_DOT) return (int8_t)codes[at];
    return (code & 8 ? -1 : 1) * MAGNITUDES[code & 7] * ldexp(8 + (scale & 7), (scale >> 3) - 10);
}

static bool passes(const char *name, i64 format, i64 row_bytes) {
    i64 panel = panel_width();
    Weight w = {data, row_scales, format, 1, OUT, IN, OUT / panel, panel * row_bytes};
    if (format == INT8_DOT)
        write_bytes(&w, 0, 0, OUT, codes, ones, 1);
    else
        write_nvfp4(&w, 0, 0, OUT, codes, groups, ones, 1);
    linear(&w, x[0], ROWS, NULL, packed, out[0], 1);
    double error = 0, size = 0;
    bool same = true;
    for (int r = 0; r < ROWS; r++) {
        linear(&w, x[r], 1, NULL, packed, alone, 1);
        same &= !memcmp(alone, out[r], sizeof alone);
        for (int o = 0; o < OUT; o++) {
            double sum = 0;
            for (int i = 0; i < IN; i++) sum += x[r][i] * value(format, o, i);
            error += pow(out[r][o] - sum, 2), size += sum * sum;
        }
    }
    printf("%s: error %.2f%%; a row alone is %s\n", name, 100 * sqrt(error / size), same ? "the same" : "DIFFERENT");
    return same && sqrt(error / size) < 0.015;
}

int main(void) {
    for (int i = 0; i < OUT * IN; i++) codes[i] = rand(), groups[i / 16] = 0x20 + rand() % 0x30, ones[i / IN] = 1;
    for (int i = 0; i < ROWS * IN; i++) x[i / IN][i % IN] = 2.0 * rand() / RAND_MAX - 1;
    printf("builds that this CPU runs: %#x\n", (int)runnable_builds());
    return !(passes("int8", INT8_DOT, IN) & passes("nvfp4", NVFP4_DOT, IN / 16 * 9));
}
