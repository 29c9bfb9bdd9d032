/* Sums the leaves that each row reaches in a forest. forest.py has the twin, and describes the tables. */
#ifndef OPWEAVE_FOREST_H
#define OPWEAVE_FOREST_H

#include <stdint.h>

enum { MISSING_LEFT, MISSING_RIGHT, ZERO_LEFT, ZERO_RIGHT, CATEGORY, TRUNCATED_CATEGORY };

typedef struct {
    int32_t column, threshold;
    uint32_t skip;
} TreeNode;

typedef struct {
    uint32_t root, output;
} Tree;

typedef struct {
    uint32_t feature, reading;
} Column;

typedef struct {
    const TreeNode *nodes;
    const Tree *trees;
    const Column *columns;
    const uint32_t *sets;
    const double *values; /* [node_count][leaf_width] */
    uint64_t node_count, tree_count, column_count, set_words, leaf_width;
} Forest;

enum { FOREST_DONE, FOREST_NO_MEMORY, FOREST_INCONSISTENT };

/* Add to `sums` [rows][outputs]. No index in the tables is trusted. */
int add_leaves(const Forest *forest, const float *x, uint64_t rows, uint64_t features, double *sums, uint64_t outputs);

#endif
