// Rounds a row of activations to int8 codes. An input stands for its code x its group's factor x its row's unit.
//
// Factors are integers, so that with NARROW_SUMS the instruction that widens the sums applies them too. There each of
// a lane's two sums has a factor of its own, for its 8 inputs. With int8 weights those inputs are *bounded*: their
// positive codes add up to at most 128, and so do their negative ones. So no weights can overflow a 16-bit sum.
//
// Without NARROW_SUMS, the groups for NVFP4 weights are *biased*, which saves a multiplication for each sum. A factor
// is then a power of two, and the group's bias is the float whose last bit is worth that factor. A sum that starts from
// the bits of the bias can be read as a float, and is then the bias plus the factor times the sum.
#pragma once

#include "dot_int8.h"
#include "functions.h"
#include "panels.h"

enum { BOUNDED_DEPTH = 512, BOUNDED_FACTOR = 1016 };  // 512 / 8 sums of 255 x 128, times 1017, fit an int32

// GROUP inputs of one row.
typedef struct {
    uint32_t codes[GROUP / 4];
    union {
        uint32_t factors;  // with NARROW_SUMS
        float factor;
        float bias;  // if the group is biased
    };
    uint32_t start;  // sums that begin here come out without the weights' offset. Bounded groups do without
} Group;

typedef struct {
    float unit;
    float excess;  // what the weights' offset adds to each total of a bounded row
} RowScale;

INLINE bool is_bounded(int format) { return NARROW_SUMS && format == INT8_DOT; }

INLINE bool is_biased(int format) { return !NARROW_SUMS && format == NVFP4_DOT; }

// How many groups share a factor, and so are multiplied in one step.
INLINE int step_groups(int format) { return !NARROW_SUMS && format == INT8_DOT ? 2 : 1; }

INLINE vec to_floats(uvec x) { return __builtin_convertvector((ivec)x, vec); }

INLINE uvec up_to_power_of_two(uvec x) {
    return (uvec) __builtin_convertvector((vec)(((uvec)to_floats(x) + 0x7fffff) & 0x7f800000), ivec);
}

static inline vec load_or_zero(const float *x, i64 left) { return left > 0 ? load_part(x, left, 0) : splat(0); }

// Never so small that its inverse overflows, and NaN if the row is not finite.
INLINE float largest_magnitude(const float *x, i64 count) {
    int32_t largest = 0;  // magnitudes order as their bits do, with NaN on top
    for (i64 i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        largest = (bits & INT32_MAX) > largest ? bits & INT32_MAX : largest;
    }
    float value;
    memcpy(&value, &largest, sizeof value);
    return !isfinite(value) ? NAN : value > 0x1p-100f ? value : 0x1p-100f;
}

// Rounds LANES groups, of which each has a lane of `inputs` and of `fields`. Returns their codes' weighted sum.
INLINE uvec round_groups(int format, const vec inputs[GROUP], float gain, float top_code, vec fields[LANES]) {
    vec above[2] = {{0}}, below[2] = {{0}}, multipliers[2];  // for each of a lane's two sums
    UNROLL for (int i = 0; i < GROUP; i++) {
        int s = NARROW_SUMS ? i / 2 % 2 : 0;
        above[s] = is_bounded(format) ? above[s] + vmax(inputs[i], splat(0)) : vmax(inputs[i], above[s]);
        below[s] = is_bounded(format) ? below[s] + vmin(inputs[i], splat(0)) : vmin(inputs[i], below[s]);
    }
    uvec factors[2], sums[2] = {{0}}, codes[GROUP / 4] = {{0}};
    UNROLL for (int s = 0; s < 2; s++) {
        typedef uint64_t pairs __attribute__((vector_size(sizeof(vec))));
        vec reach = vmax(above[s], -below[s]);
        if (step_groups(format) == 2) reach = vmax(reach, (vec)((pairs)reach << 32 | (pairs)reach >> 32));
        factors[s] = (uvec) __builtin_convertvector(reach * gain, ivec) + 1;
        if (is_biased(format)) factors[s] = up_to_power_of_two(factors[s]);
        multipliers[s] = gain * top_code / to_floats(factors[s]);
    }
    UNROLL for (int i = 0; i < GROUP; i++) {
        int s = NARROW_SUMS ? i / 2 % 2 : 0;
        vec shifter = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
        uvec code = (uvec)fmadd(inputs[i], multipliers[s], shifter) - (uvec)shifter;
        sums[s] += code, codes[i / 4] |= (code & 255) << i % 4 * 8;
    }
    uint32_t offset = format == INT8_DOT ? WEIGHT_OFFSET : NVFP4_OFFSET;
    UNROLL for (int i = 0; i < LANES; i++)
        fields[i] = (vec)codes[i % 4];  // those past a Group's end are never stored
    fields[4] = NARROW_SUMS ? (vec)(factors[0] | factors[1] << 16) : to_floats(factors[0]);
    fields[5] = (vec)(NARROW_SUMS ? (sums[0] * -offset & 0xffff) | sums[1] * -offset << 16 : sums[0] * -offset);
    if (is_biased(format)) {
        fields[4] *= 0x1.8p23f;
        fields[5] = (vec)((uvec)fields[5] + (uvec)fields[4]);
    }
    return sums[0] * factors[0] + sums[1] * factors[1];
}

// The groups of one step lie together, and `rows` such steps apart.
INLINE RowScale round_row(int format, const float *x, i64 count, Group *out, i64 rows) {
    int together = step_groups(format);
    i64 groups = ceil_div(count, together * GROUP) * together;
    // Rounding can add a half to each of 8 bounded codes, and their sum can be 8 times the largest.
    float top_code = is_bounded(format) ? 124 : 127, top_factor = is_bounded(format) ? BOUNDED_FACTOR / 8 : 32000;
    float largest = largest_magnitude(x, count), gain = top_factor / largest;
    vec weighted = {0};
    for (i64 first = 0; first < groups; first += LANES) {
        vec inputs[GROUP], fields[LANES], padded[GROUP];
        const float *source = x + first * GROUP;
        if ((first + LANES) * GROUP > count) {
            UNROLL for (i64 i = 0; i < GROUP; i++)
                padded[i] = load_or_zero(source + i * LANES, count - first * GROUP - i * LANES);
            source = (const float *)padded;
        }
        UNROLL for (int part = 0; part < GROUP; part += LANES) {
            UNROLL for (int g = 0; g < LANES; g++)
                inputs[part + g] = load(source + g * GROUP + part);
            transpose(inputs + part);
        }
        weighted += to_floats(round_groups(format, inputs, gain, top_code, fields));
        transpose(fields);
        UNROLL for (int g = 0; g < LANES; g++) {
            if (first + g < groups) memcpy(out + g % together, fields + g, sizeof *out);
            if ((g + 1) % together == 0) out += together * rows;
        }
    }
    return (RowScale){largest / (top_factor * top_code), is_bounded(format) ? WEIGHT_OFFSET * sum_lanes(weighted) : 0};
}
