// A row of logits as unnormalized probabilities, or *masses*, in which the highest logit has mass 1.
#pragma once

#include <float.h>

#include "functions.h"

enum { RUN = 256 };  // logits summed in float32 before the sum moves to float64

typedef struct {
    float soft_cap, inverse_cap, peak, inverse_temperature, floor;
} Distribution;

INLINE vec capped(const Distribution *d, vec logits) {
    return d->soft_cap ? vtanh(logits * d->inverse_cap) * d->soft_cap : logits;
}

INLINE Distribution distribution(float highest, float soft_cap, float temperature, float floor) {
    Distribution d = {soft_cap, soft_cap ? 1 / soft_cap : 0, 0, fminf(1 / temperature, FLT_MAX), floor};
    d.peak = capped(&d, splat(highest))[0];
    return d;
}

// The log of the mass at temperature 1 and with no floor.
INLINE vec raw_log_mass(const Distribution *d, vec logits) {
    vec value = capped(d, logits);
    return vmin(splat(0), value - d->peak);
}

// Never below -88, where the mass is 0, so that mass times log mass is finite.
INLINE vec log_mass(const Distribution *d, vec logits, vec raw) {
    return pick(logits < d->floor, splat(-88), vmax(splat(-88), raw * d->inverse_temperature));
}

INLINE vec mass(const Distribution *d, vec logits) { return vexp(log_mass(d, logits, raw_log_mass(d, logits))); }

INLINE i64 whole_runs(i64 vocabulary) { return ceil_div(vocabulary, RUN) * RUN; }
