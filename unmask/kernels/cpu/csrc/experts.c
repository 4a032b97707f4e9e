// The expert layer: sorts the choices by expert, so that each expert's weights are read once for all its rows.
#include "blocks.h"
#include "threads.h"

// Afterwards expert e has the choices order[starts[e]] up to order[starts[e + 1]].
static void sort_choices(const i64 *topk_ids, i64 choices, i64 count, int32_t *order, int32_t *starts) {
    memset(starts, 0, (count + 2) * sizeof *starts);
    for (i64 i = 0; i < choices; i++) starts[topk_ids[i] + 2]++;
    for (i64 e = 2; e < count + 2; e++) starts[e] += starts[e - 1];
    for (i64 i = 0; i < choices; i++) order[starts[topk_ids[i] + 1]++] = i;
}

bool experts(const Weight *gate_up, const Weight *down, const float *x, i64 rows, const i64 *topk_ids,
             const float *topk_weights, i64 k, i64 activation, float *hidden, int32_t *order, uint8_t *packed,
             float *out, i64 threads) {
    i64 choices = rows * k, inner = down->in, width = down->out, half = ceil_div(down->panels, 2);
    for (i64 i = 0; i < choices; i++)
        if (topk_ids[i] < 0 || topk_ids[i] >= down->experts) return false;
    int32_t *starts = order + choices;
    sort_choices(topk_ids, choices, down->experts, order, starts);
    memset(out, 0, rows * width * sizeof *out);

#pragma omp parallel num_threads(team(threads, choices * gate_up->panels * gate_up->in * 4))
    {
        Block block;
        for (i64 e = 0; e < down->experts; e++) {
            i64 end = starts[e + 1], size = block_rows(end - starts[e], most_rows(gate_up));
            for (i64 first = starts[e]; first < end; first += size) {
                block.rows = min(size, end - first);
                for (i64 r = 0; r < block.rows; r++) block.x[r] = x + order[first + r] / k * gate_up->in;
                pack_block(gate_up, &block, packed, first);
#pragma omp for schedule(static) nowait
                for (i64 panel = 0; panel < ceil_div(inner, PANEL); panel++)
                    multiply_gated(gate_up, e, panel, &block, activation, hidden + first * inner);
            }
        }
#pragma omp barrier
        // A static schedule gives a thread the same columns every time, so a row's experts add up in order of id.
        for (i64 e = 0; e < down->experts; e++) {
            i64 end = starts[e + 1], size = block_rows(end - starts[e], most_rows(down));
            for (i64 first = starts[e]; first < end; first += size) {
                float *targets[BLOCK_ROWS];
                fill_block(&block, hidden + first * inner, min(size, end - first), inner);
                pack_block(down, &block, packed, first);
                for (i64 r = 0; r < block.rows; r++) targets[r] = out + order[first + r] / k * width;
#pragma omp for schedule(static) nowait
                for (i64 panel = 0; panel < half; panel++) {
                    Line totals[2][BLOCK_ROWS];
                    multiply_panels(down, e, panel, panel + half, &block, totals);
                    for (i64 p = 0, column = panel * PANEL; p < 2 && column < width; p++, column += half * PANEL) {
                        for (i64 r = 0; r < block.rows; r++) {
                            vec share = splat(topk_weights[order[first + r]]);
                            Line sum = load_line_part(targets[r] + column, width - column);
                            sum.low = fmadd(share, totals[p][r].low, sum.low);
                            sum.high = fmadd(share, totals[p][r].high, sum.high);
                            store_line_part(targets[r] + column, width - column, sum);
                        }
                    }
                }
            }
        }
    }
    return true;
}
