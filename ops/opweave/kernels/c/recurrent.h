/* Recurrences along sequences that lie end to end. `offsets` has `sequences + 1` entries. Both return 0 when out of
   memory. */
#ifndef OPWEAVE_RECURRENT_H
#define OPWEAVE_RECURRENT_H

#include <stdint.h>

enum { CHAIN_IDENTITY, CHAIN_SIGMOID, CHAIN_TANH, CHAIN_RELU };

typedef struct {
    int gate, candidate, update_keeps, reset_after, reverse;
} GruForm;

int chain_gru(const float *x, const int64_t *offsets, int64_t sequences, const float *gates, const float *candidate,
              const float *first, int64_t width, GruForm form, float *states);
int chain_viterbi(const float *emissions, const int64_t *offsets, int64_t sequences, const float *transitions,
                  int64_t tags, int64_t *path);

#endif
