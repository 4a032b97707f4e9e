// Reduces each row of logits to a pick and its statistics.
#include "distribution.h"
#include "threads.h"

typedef struct {
    float first, second;
    bool has_nan;
} Leaders;

typedef struct {
    double mass, raw_mass, mass_times_log;
} Sums;

i64 vocabulary_scratch(i64 vocabulary) { return 2 * whole_runs(vocabulary); }

static Leaders find_leaders(const float *logits, i64 count) {
    vec first = splat(-INFINITY), second = first;
    ivec nan = {0};
    for (i64 i = 0; i < count; i += LANES) {
        vec x = load_part(logits + i, count - i, -INFINITY);
        nan |= x != x;
        second = vmax(vmin(first, x), second);
        first = vmax(x, first);
    }
    Leaders leaders = {-INFINITY, max_lane(second), lane_bits(nan)};
    for (int i = 0; i < LANES; i++) {
        leaders.second = fmaxf(leaders.second, fminf(leaders.first, first[i]));
        leaders.first = fmaxf(leaders.first, first[i]);
    }
    return leaders;
}

static i64 index_of(const float *logits, i64 count, float value) {
    for (i64 i = 0; i < count; i += LANES) {
        unsigned found = lane_bits(load_part(logits + i, count - i, NAN) == value);
        if (found) return i + __builtin_ctz(found);
    }
    return 0;
}

// Fills `masses`, and `runs` with the sum of each RUN of them. If `plain`, the raw masses are the same ones.
INLINE Sums weigh(Distribution d, bool plain, const float *logits, i64 count, float *masses, float *runs) {
    Sums sums = {0};
    for (i64 first = 0; first < count; first += RUN) {
        vec total = {0}, raw_total = {0}, times_log = {0};
        for (i64 i = first; i < min(first + RUN, count); i += LANES) {
            vec x = load_part(logits + i, count - i, 0), raw = raw_log_mass(&d, x);
            if (count - i < LANES) raw = pick(lanes_between(0, count - i), raw, splat(-INFINITY));
            vec logs = plain ? vmax(splat(-88), raw) : log_mass(&d, x, raw), m = bounded_exp(logs);
            store(masses + i, m);
            total += m;
            times_log = fmadd(m, logs, times_log);
            if (!plain) raw_total += bounded_exp(vmax(splat(-88), raw));
        }
        sums.mass += runs[first / RUN] = sum_lanes(total);
        sums.raw_mass += sum_lanes(plain ? total : raw_total);
        sums.mass_times_log += sum_lanes(times_log);
    }
    return sums;
}

// Takes the banned token out of `runs`, and returns the mass that is left.
static double drop_banned(const float *masses, float *runs, i64 count, i64 banned) {
    if (banned >= 0) {
        double rest = 0;
        for (i64 i = banned / RUN * RUN; i < min((banned / RUN + 1) * RUN, count); i++)
            rest += i == banned ? 0 : masses[i];
        runs[banned / RUN] = rest;
    }
    double total = 0;
    for (i64 i = 0; i * RUN < count; i++) total += runs[i];
    return total;
}

// The token at which the running mass passes `target`, or `fallback` if nothing has mass. Rounding never lands it on a
// token without mass.
static i64 draw(const float *masses, const float *runs, i64 count, i64 banned, double target, i64 fallback) {
    double below = 0;
    i64 run = 0, last = ceil_div(count, RUN) - 1, token = fallback;
    while (last > 0 && !(runs[last] > 0)) last--;
    while (run < last && below + runs[run] <= target) below += runs[run++];
    for (i64 i = run * RUN; i < min((run + 1) * RUN, count) && below <= target; i++)
        if (i != banned && masses[i] > 0) below += masses[i], token = i;
    return token;
}

static void reduce_row(float *logits, i64 count, float temperature, float soft_cap, float uniform, float floor,
                       i64 banned, bool keep, float *masses, float *out) {
    float banned_logit = -INFINITY;
    if (banned >= 0) banned_logit = logits[banned], logits[banned] = -INFINITY;
    Leaders leaders = find_leaders(logits, count);
    i64 best = index_of(logits, count, leaders.first);
    if (banned >= 0) logits[banned] = banned_logit;
    out[TOKEN] = out[BEST] = best;
    if (leaders.has_nan || !isfinite(leaders.first) || !(banned_logit < INFINITY)) {
        out[PROBABILITY] = out[RAW_PROBABILITY] = out[ENTROPY] = out[MARGIN] = out[DRAW_PROBABILITY] = NAN;
        for (i64 i = 0; keep && i < count; i++) logits[i] = NAN;
        return;
    }

    if (floor > leaders.first) floor = leaders.first;
    Distribution d = distribution(fmaxf(leaders.first, banned_logit), soft_cap, temperature, floor);
    float *runs = masses + whole_runs(count);
    Sums sums = temperature == 1 && floor == -INFINITY ? weigh(d, true, logits, count, masses, runs)
                                                       : weigh(d, false, logits, count, masses, runs);
    // Subtracting is precise enough for a greedy row, unless the banned token has most of the mass.
    double drawable = sums.mass - (banned >= 0 ? masses[banned] : 0);
    if (uniform >= 0 || drawable < sums.mass / 2) drawable = drop_banned(masses, runs, count, banned);
    i64 token = uniform >= 0 ? draw(masses, runs, count, banned, uniform * drawable, best) : best;
    float runner_up = count > 1 ? mass(&d, splat(fmaxf(leaders.second, banned_logit)))[0] : 0;
    out[TOKEN] = token;
    out[PROBABILITY] = masses[token] / sums.mass;
    out[RAW_PROBABILITY] = vexp(raw_log_mass(&d, splat(logits[token])))[0] / sums.raw_mass;
    out[ENTROPY] = log(sums.mass) - sums.mass_times_log / sums.mass;
    out[MARGIN] = (masses[best] - runner_up) / sums.mass;
    out[DRAW_PROBABILITY] = drawable > 0 ? masses[token] / drawable : 1;
    float inverse = 1 / sums.mass;
    if (keep)
        for (i64 i = 0; i < count; i++) logits[i] = masses[i] * inverse;
}

void reduce_vocab(float *logits, i64 rows, i64 vocabulary, const float *temperature, float soft_cap,
                  const float *uniform, const float *floors, i64 banned, i64 keep, float *scratch, float *out,
                  i64 threads) {
#pragma omp parallel for schedule(dynamic) num_threads(team(threads, (rows - 1) * vocabulary))
    for (i64 row = 0; row < rows; row++)
        reduce_row(logits + row * vocabulary, vocabulary, temperature[row], soft_cap, uniform[row],
                   floors ? floors[row] : -INFINITY, banned < vocabulary ? banned : -1, keep,
                   scratch + thread_index() * vocabulary_scratch(vocabulary), out + row * STATS);
}
