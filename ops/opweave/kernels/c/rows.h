/* Kernels that move rows to where their ids say. Their twins are in rows.py. */
#ifndef OPWEAVE_ROWS_H
#define OPWEAVE_ROWS_H

#include <stdint.h>

/* A vector of int32, or of int64 if `wide`. */
typedef struct {
    const void *data;
    int64_t count;
    int wide;
} Ids;

enum { ASSIGN, ADD, SUBTRACT, MULTIPLY, MAXIMUM, MINIMUM, DIVIDE, COMBINERS };

/* The first three return how many ids they handled: fewer than all if the next is outside [0, rows). */

/* `combine_TYPE[combiner]` folds each row of `updates` into its row of `target`. Integers have no DIVIDE. */
typedef int64_t (*Combine)(void *target, int64_t rows, int64_t width, Ids ids, const void *updates);
extern const Combine combine_float[COMBINERS], combine_double[COMBINERS], combine_int32_t[COMBINERS],
    combine_int64_t[COMBINERS];

int64_t count_ids(Ids ids, int64_t *counts, int64_t rows);

/* Copy each row of `bytes` bytes to row `next[id]++` of `grouped`, which must stay below the number of ids. */
int64_t group_rows(Ids ids, const char *source, int64_t bytes, int64_t *next, int64_t rows, char *grouped);

/* Number under 2^30 keys in order of first appearance, and return how many are distinct. `table` is workspace. */
enum { SLOTS_PER_KEY = 4 };
int64_t number_keys(Ids keys, int64_t *numbers, void *distinct, uint32_t *table);

#endif
