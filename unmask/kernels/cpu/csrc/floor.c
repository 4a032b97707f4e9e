// Top-k and top-p as a floor on the logits, found by bisection over the floats instead of a sort.
#include "distribution.h"
#include "threads.h"

// Floats in order are these integers in order. The mapping is its own inverse.
INLINE int32_t flip(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE i64 rank_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return flip(bits);
}

INLINE float at_rank(i64 rank) {
    int32_t bits = flip(rank);
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

typedef struct {
    i64 count;
    double mass;
} Tally;

// The logits that are at least `pivot`. Without `masses` each weighs 1.
INLINE Tally tally(const float *logits, const float *masses, i64 count, float pivot) {
    ivec counts = {0};
    double mass = 0;
    for (i64 first = 0; first < count; first += RUN) {
        vec sum = {0};
        for (i64 i = first; i < min(first + RUN, count); i += LANES) {
            ivec kept = load_part(logits + i, count - i, NAN) >= pivot;
            counts -= kept;
            if (masses) sum += only(kept, load(masses + i));
        }
        if (masses) mass += sum_lanes(sum);
    }
    i64 kept = 0;
    for (int i = 0; i < LANES; i++) kept += counts[i];
    return (Tally){kept, masses ? mass : kept};
}

// The highest logit such that those from it up weigh `target`. Overwrites `masses`, and `spare` with logits.
INLINE float cut(const float *logits, float *masses, i64 count, float highest, double target, float *spare) {
    i64 low = rank_of(-INFINITY), high = rank_of(highest + 0.0f) + 1;  // the answer is in [low, high)
    Tally from_low = {count, 0}, from_high = {0, 0};
    double dropped = 0;  // the mass above the logits still held
    while (high - low > 1) {
        i64 middle = low + (high - low) / 2;
        Tally kept = tally(logits, masses, count, at_rank(middle));
        if (kept.mass > 0 && dropped + kept.mass >= target)
            low = middle, from_low = kept;
        else
            high = middle, from_high = kept;
        if ((from_low.count - from_high.count) * 16 >= count) continue;

        i64 held = 0;
        for (i64 i = 0; i < count; i += LANES) {
            vec x = load_part(logits + i, count - i, NAN);
            for (unsigned in = lane_bits((x >= at_rank(low)) & ~(x >= at_rank(high))); in; in &= in - 1, held++) {
                spare[held] = logits[i + __builtin_ctz(in)];
                if (masses) masses[held] = masses[i + __builtin_ctz(in)];
            }
        }
        dropped += from_high.mass;
        logits = spare, count = held, from_low = (Tally){held, 0}, from_high = (Tally){0, 0};
    }
    // Rounding in the sums can leave `low` short of a logit.
    float lowest = highest;
    for (i64 i = 0; i < count; i++)
        if (logits[i] >= at_rank(low) && logits[i] < lowest) lowest = logits[i];
    return lowest;
}

static float floor_of_row(const float *logits, i64 count, float temperature, float soft_cap, float top_k, float top_p,
                          float *scratch) {
    if (!(top_k > 0) && !(top_p < 1)) return -INFINITY;
    vec peaks = splat(-INFINITY);
    for (i64 i = 0; i < count; i += LANES) peaks = vmax(load_part(logits + i, count - i, -INFINITY), peaks);
    float highest = max_lane(peaks), *masses = scratch + whole_runs(count);
    float floor = top_k > 0 ? cut(logits, NULL, count, highest, fmin(top_k, count), scratch) : -INFINITY;
    if (!(top_p < 1)) return floor;

    Distribution d = distribution(highest, soft_cap, temperature, floor);
    for (i64 i = 0; i < count; i += LANES) {
        vec x = load_part(logits + i, count - i, -INFINITY);
        store(masses + i, lane_bits(x >= floor) ? mass(&d, x) : splat(0));
    }
    double target = top_p * tally(logits, masses, count, floor).mass;
    return fmaxf(floor, cut(logits, masses, count, highest, target, scratch));
}

void logit_floor(const float *logits, i64 rows, i64 vocabulary, const float *temperature, float soft_cap,
                 const float *top_k, const float *top_p, float *scratch, float *out, i64 threads) {
#pragma omp parallel for schedule(dynamic) num_threads(team(threads, (rows - 1) * vocabulary))
    for (i64 row = 0; row < rows; row++)
        out[row] = floor_of_row(logits + row * vocabulary, vocabulary, temperature[row], soft_cap, top_k[row],
                                top_p[row], scratch + thread_index() * vocabulary_scratch(vocabulary));
}
