/* The twins of these are `gru_in_numpy` and `viterbi_in_numpy` in recurrent.py. */
#include "recurrent.h"

#include <math.h>
#include <stdlib.h>

#include "kernels.h"

VECTOR_CLONES static void multiply(const float *restrict vector, const float *restrict matrix, int64_t rows,
                                   int64_t columns, float *restrict product) {
    for (int64_t column = 0; column < columns; column++) product[column] = 0;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < columns; column++)
            product[column] += vector[row] * matrix[row * columns + column];
}

static inline float activate(float x, int kind) {
    switch (kind) {
        case CHAIN_SIGMOID: return 1 / (1 + expf(-x));
        case CHAIN_TANH: return tanhf(x);
        case CHAIN_RELU: return x < 0 ? 0 : x;
        default: return x;
    }
}

int chain_gru(const float *x, const int64_t *offsets, int64_t sequences, const float *gates, const float *candidate,
              const float *first, int64_t width, GruForm form, float *states) {
    float *update = malloc((size_t)(3 * width + 1) * sizeof *update);
    if (!update) return 0;
    float *reset = update + width, *recalled = reset + width;

    for (int64_t sequence = 0; sequence < sequences; sequence++) {
        const float *old = first + sequence * width;
        for (int64_t step = 0; step < offsets[sequence + 1] - offsets[sequence]; step++) {
            int64_t row = form.reverse ? offsets[sequence + 1] - 1 - step : offsets[sequence] + step;
            const float *given = x + 3 * width * row;
            float *state = states + width * row;
            multiply(old, gates, width, 2 * width, update);
            for (int64_t i = 0; i < 2 * width; i++) update[i] = activate(update[i] + given[i], form.gate);
            if (!form.reset_after)
                for (int64_t i = 0; i < width; i++) reset[i] *= old[i];
            multiply(form.reset_after ? old : reset, candidate, width, width, recalled);
            for (int64_t i = 0; i < width; i++) {
                float past = form.reset_after ? reset[i] * recalled[i] : recalled[i];
                float next = activate(given[2 * width + i] + past, form.candidate);
                state[i] = form.update_keeps ? next + update[i] * (old[i] - next) : old[i] + update[i] * (next - old[i]);
            }
            old = state;
        }
    }
    free(update);
    return 1;
}

VECTOR_CLONES static void advance(const float *restrict before, const float *restrict moves, int64_t tags,
                                  float *restrict best, int32_t *restrict came_from) {
    for (int64_t to = 0; to < tags; to++) best[to] = before[0] + moves[to], came_from[to] = 0;
    for (int32_t from = 1; from < tags; from++)
        for (int64_t to = 0; to < tags; to++) {
            float score = before[from] + moves[from * tags + to];
            came_from[to] = score > best[to] ? from : came_from[to];
            best[to] = score > best[to] ? score : best[to];
        }
}

int chain_viterbi(const float *emissions, const int64_t *offsets, int64_t sequences, const float *transitions,
                  int64_t tags, int64_t *path) {
    float *best = malloc((size_t)(2 * tags) * sizeof *best);
    int32_t *came_from = malloc((size_t)(offsets[sequences] * tags + 1) * sizeof *came_from);
    int allocated = best && came_from;

    for (int64_t sequence = 0; allocated && sequence < sequences; sequence++) {
        int64_t start = offsets[sequence], end = offsets[sequence + 1], tag = 0;
        if (start == end) continue;
        for (int64_t i = 0; i < tags; i++) best[i] = emissions[start * tags + i] + transitions[i];
        for (int64_t row = start + 1; row < end; row++) {
            advance(best, transitions + 2 * tags, tags, best + tags, came_from + row * tags);
            for (int64_t i = 0; i < tags; i++) best[i] = best[tags + i] + emissions[row * tags + i];
        }
        for (int64_t i = 1; i < tags; i++)
            if (best[i] + transitions[tags + i] > best[tag] + transitions[tags + tag]) tag = i;
        for (int64_t row = end - 1; row > start; row--) {
            path[row] = tag;
            tag = came_from[row * tags + tag];
        }
        path[start] = tag;
    }
    free(best);
    free(came_from);
    return allocated;
}
