// Makes a list of calls that Python recorded, so that a small forward pays for one call from Python, not hundreds.
#include "api.h"

#define P(n) (void *)call->arguments[n].integer
#define I(n) call->arguments[n].integer
#define F(n) (float)call->arguments[n].real

static bool make(const Call *call) {
    switch (call->function) {
        case EMBED:
            return embed(P(0), P(1), I(2), P(3), I(4));
        case LINEAR:
            return linear(P(0), P(1), I(2), P(3), P(4), P(5), I(6)), true;
        case GATED_LINEAR:
            return gated_linear(P(0), P(1), I(2), I(3), P(4), P(5), I(6)), true;
        case RMS_NORM:
            return rms_norm(P(0), P(1), P(2), I(3), I(4), F(5), P(6), I(7)), true;
        case STORE_KV:
            return store_kv(P(0), P(1), P(2), I(3), P(4), I(5), P(6), I(7), I(8), P(9), I(10), I(11), P(12), P(13),
                            I(14), F(15), P(16), I(17));
        case ATTEND:
            return attend(P(0), P(1), P(2), I(3), F(4), I(5), P(6), I(7));
        case WIDEN_ROWS:
            return widen_rows(P(0), I(1), I(2), I(3), P(4), I(5)), true;
        case NARROW:
            return narrow(P(0), I(1), P(2), I(3)), true;
        default:
            return false;
    }
}

bool replay(const Call *calls, i64 count) {
    for (i64 i = 0; i < count; i++)
        if (!make(calls + i)) return false;
    return true;
}
