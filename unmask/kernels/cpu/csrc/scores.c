// Log-probabilities: of one given token in each row of logits, and of the row's likeliest tokens.
#include "distribution.h"
#include "threads.h"

// Lists the `top` highest logits and their ids, best first. Of equal logits, the one with the lower id comes first.
static void find_top(const float *logits, i64 count, i64 top, float *ids, float *values) {
    for (i64 first = 0, held = 0; first < count; first += LANES) {
        if (held == top && !lane_bits(load_part(logits + first, count - first, NAN) > values[top - 1])) continue;
        for (i64 id = first; id < min(first + LANES, count); id++) {
            if (held == top && !(logits[id] > values[top - 1])) continue;
            i64 place = held < top ? held++ : top - 1;
            for (; place > 0 && logits[id] > values[place - 1]; place--)
                ids[place] = ids[place - 1], values[place] = values[place - 1];
            ids[place] = id, values[place] = logits[id];
        }
    }
}

static void score_row(const float *logits, i64 count, i64 token, i64 top, float soft_cap, float *out) {
    vec peaks = splat(-INFINITY);
    ivec above = {0};
    for (i64 i = 0; i < count; i += LANES) {
        vec x = load_part(logits + i, count - i, -INFINITY);
        peaks = vmax(x, peaks);
        above -= x > logits[token];
    }
    Distribution d = distribution(max_lane(peaks), soft_cap, 1, -INFINITY);
    double total = 0;
    for (i64 first = 0; first < count; first += RUN) {
        vec sum = {0};
        for (i64 i = first; i < min(first + RUN, count); i += LANES) {
            vec masses = vexp(raw_log_mass(&d, load_part(logits + i, count - i, 0)));
            sum += count - i < LANES ? only(lanes_between(0, count - i), masses) : masses;
        }
        total += sum_lanes(sum);
    }
    float log_total = log(total), *ids = out + SCORES, *values = ids + top;
    out[SCORED_TOKEN] = token;
    out[LOGPROB] = raw_log_mass(&d, splat(logits[token]))[0] - log_total;
    out[RANK] = 1 + sum_lanes(__builtin_convertvector(above, vec));
    if (top) find_top(logits, count, top, ids, values);
    for (i64 i = 0; i < top; i++) values[i] = raw_log_mass(&d, splat(values[i]))[0] - log_total;
}

bool score_tokens(const float *logits, i64 rows, i64 vocabulary, const i64 *tokens, i64 top, float soft_cap, float *out,
                  i64 threads) {
    if (top < 0 || top > vocabulary) return false;
    for (i64 row = 0; row < rows; row++)
        if (tokens[row] < 0 || tokens[row] >= vocabulary) return false;
#pragma omp parallel for schedule(dynamic) num_threads(team(threads, (rows - 1) * vocabulary))
    for (i64 row = 0; row < rows; row++)
        score_row(logits + row * vocabulary, vocabulary, tokens[row], top, soft_cap, out + row * (SCORES + 2 * top));
    return true;
}
