#include "forest.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Each step down a tree waits for the one before, so LANES walks go on side by side. A tree stays in the cache while a
   BLOCK of rows passes through it. */
enum { LANES = 8, BLOCK = 128 };

static inline int32_t key_of(float x, uint32_t reading) {
    if (reading >= CATEGORY) {
        if (isnan(x)) return 0;
        return (reading == CATEGORY ? x >= 0 : x > -1) && x < 0x1p30f ? (int32_t)x + 1 : INT32_MAX;
    }
    if (reading >= ZERO_LEFT ? !(fabsf(x) > 1e-35f) : isnan(x))
        return reading == MISSING_LEFT || reading == ZERO_LEFT ? INT32_MIN : INT32_MAX;
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

/* Whether the node's set holds the row's category, or -1 if the node is not sound. */
static int is_listed(const Forest *forest, const TreeNode *node, const int32_t *keys) {
    uint64_t column = (uint32_t)~node->column, set = (uint32_t)node->threshold;
    if (column >= forest->column_count || set >= forest->set_words || forest->sets[set] >= forest->set_words - set)
        return -1;
    uint32_t key = (uint32_t)keys[column];
    return key / 32 < forest->sets[set] && forest->sets[set + 1 + key / 32] >> key % 32 & 1;
}

/* Move each lane from its root to its leaf. A step never goes back, so this ends whatever the tables hold. */
static inline __attribute__((always_inline)) int descend(const Forest *forest, uint64_t at[LANES], const int32_t *keys,
                                                         uint64_t stride) {
    const TreeNode *nodes = forest->nodes;
    const uint64_t node_count = forest->node_count, column_count = forest->column_count;
    for (uint64_t moved = 1; moved;) {
        moved = 0;
#pragma GCC unroll 8
        for (int lane = 0; lane < LANES; lane++) {
            if (__builtin_expect(at[lane] >= node_count, 0)) return 0;
            const TreeNode *node = nodes + at[lane];
            const int32_t *row = keys + (uint64_t)lane * stride;
            uint64_t step = node->skip;
            if (__builtin_expect((uint32_t)node->column < column_count, 1)) {
                step += row[(uint32_t)node->column] > node->threshold;
            } else {
                int listed = is_listed(forest, node, row);
                if (listed < 0) return 0;
                step += (uint64_t)listed;
            }
            at[lane] += step;
            moved |= step;
        }
    }
    return 1;
}

static inline void add_leaf(const double *values, uint64_t width, uint64_t leaf, double *sums) {
    if (width == 1)
        *sums += values[leaf];
    else
        for (uint64_t i = 0; i < width; i++) sums[i] += values[leaf * width + i];
}

/* The lanes are rows, so their count is a multiple of LANES. */
static int walk_rows(const Forest *forest, const int32_t *keys, uint64_t rows, double *sums, uint64_t outputs) {
    for (const Tree *tree = forest->trees; tree < forest->trees + forest->tree_count; tree++)
        for (uint64_t first = 0; first < rows; first += LANES) {
            uint64_t at[LANES];
            for (int lane = 0; lane < LANES; lane++) at[lane] = tree->root;
            if (!descend(forest, at, keys + first * forest->column_count, forest->column_count)) return 0;
            for (uint64_t lane = 0; lane < LANES; lane++)
                add_leaf(forest->values, forest->leaf_width, at[lane], sums + (first + lane) * outputs + tree->output);
        }
    return 1;
}

/* The lanes are trees, for one row. They are added in the same order as above, so a row's sum is the same either way. */
static int walk_trees(const Forest *forest, const int32_t *keys, double *sums) {
    for (uint64_t first = 0; first < forest->tree_count; first += LANES) {
        const Tree *trees = forest->trees + first;
        uint64_t at[LANES], count = forest->tree_count - first < LANES ? forest->tree_count - first : LANES;
        for (uint64_t lane = 0; lane < LANES; lane++) at[lane] = trees[lane < count ? lane : 0].root;
        if (!descend(forest, at, keys, 0)) return 0;
        for (uint64_t lane = 0; lane < count; lane++)
            add_leaf(forest->values, forest->leaf_width, at[lane], sums + trees[lane].output);
    }
    return 1;
}

int add_leaves(const Forest *forest, const float *x, uint64_t rows, uint64_t features, double *sums, uint64_t outputs) {
    const uint64_t width = forest->column_count;
    for (uint64_t i = 0; i < width; i++)
        if (forest->columns[i].feature >= features) return FOREST_INCONSISTENT;
    for (uint64_t i = 0; i < forest->tree_count; i++)
        if (forest->trees[i].output + forest->leaf_width > outputs) return FOREST_INCONSISTENT;
    int32_t *keys = malloc(((rows < BLOCK ? rows : BLOCK) * width + 1) * sizeof *keys);
    if (!keys) return FOREST_NO_MEMORY;

    int sound = 1;
    for (uint64_t first = 0; sound && first < rows; first += BLOCK) {
        uint64_t count = rows - first < BLOCK ? rows - first : BLOCK, in_lanes = count - count % LANES;
        for (uint64_t row = 0; row < count; row++)
            for (uint64_t i = 0; i < width; i++) {
                Column column = forest->columns[i];
                keys[row * width + i] = key_of(x[(first + row) * features + column.feature], column.reading);
            }
        sound = walk_rows(forest, keys, in_lanes, sums + first * outputs, outputs);
        for (uint64_t row = in_lanes; sound && row < count; row++)
            sound = walk_trees(forest, keys + row * width, sums + (first + row) * outputs);
    }
    free(keys);
    return sound ? FOREST_DONE : FOREST_INCONSISTENT;
}
