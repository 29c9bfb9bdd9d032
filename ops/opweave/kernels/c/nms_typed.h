/* The body of nms.c, included once for each REAL. */

typedef struct {
    REAL score;
    int64_t index;
} TYPED(Candidate);

/* Unused lanes stay zero: a box with no area overlaps nothing. */
typedef struct {
    REAL top[BLOCK], left[BLOCK], bottom[BLOCK], right[BLOCK], area[BLOCK];
} TYPED(Block);

static inline int TYPED(precedes)(TYPED(Candidate) a, TYPED(Candidate) b) {
    return (a.score > b.score) | ((a.score == b.score) & (a.index < b.index));
}

static inline void TYPED(sift_down)(TYPED(Candidate) *heap, int64_t size, int64_t at) {
    TYPED(Candidate) moving = heap[at];
    for (int64_t child = 2 * at + 1; child < size; child = 2 * at + 1) {
        if (child + 1 < size) child += TYPED(precedes)(heap[child + 1], heap[child]);
        if (!TYPED(precedes)(heap[child], moving)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = moving;
}

VECTOR_CLONES static int TYPED(overlaps)(const TYPED(Block) *kept, int64_t blocks, REAL top, REAL left, REAL bottom,
                                         REAL right, REAL area, REAL threshold) {
    for (const TYPED(Block) *block = kept; block < kept + blocks; block++) {
        int found = 0;
        for (int lane = 0; lane < BLOCK; lane++) {
            REAL height = LESSER(bottom, block->bottom[lane]) - GREATER(top, block->top[lane]);
            REAL width = LESSER(right, block->right[lane]) - GREATER(left, block->left[lane]);
            REAL shared = GREATER(height, 0) * GREATER(width, 0);
            found |= (block->area[lane] > 0) & (shared / (area + block->area[lane] - shared) > threshold);
        }
        if (found) return 1;
    }
    return 0;
}

int64_t TYPED(nms)(const REAL *boxes, const REAL *scores, int64_t count, REAL iou_threshold, REAL score_threshold,
                   int64_t *picked, int64_t limit) {
    TYPED(Candidate) *heap = malloc((size_t)(count + 1) * sizeof *heap);
    TYPED(Block) *kept = calloc((size_t)(limit / BLOCK + 1), sizeof *kept);
    if (!heap || !kept) {
        free(heap);
        free(kept);
        return -1;
    }

    /* A heap rather than a sort: most calls reach their limit long before the last candidate. */
    int64_t size = 0, total = 0;
    for (int64_t i = 0; i < count; i++) {
        heap[size] = (TYPED(Candidate)){scores[i], i};
        size += scores[i] > score_threshold;
    }
    for (int64_t at = size / 2 - 1; at >= 0; at--) TYPED(sift_down)(heap, size, at);

    while (size > 0 && total < limit) {
        int64_t index = heap[0].index;
        heap[0] = heap[--size];
        TYPED(sift_down)(heap, size, 0);

        const REAL *box = boxes + 4 * index;
        REAL top = LESSER(box[0], box[2]), bottom = GREATER(box[2], box[0]);
        REAL left = LESSER(box[1], box[3]), right = GREATER(box[3], box[1]);
        REAL area = (bottom - top) * (right - left);
        int64_t blocks = (total + BLOCK - 1) / BLOCK;
        if (area > 0 && TYPED(overlaps)(kept, blocks, top, left, bottom, right, area, iou_threshold)) continue;

        TYPED(Block) *block = kept + total / BLOCK;
        int64_t lane = total % BLOCK;
        block->top[lane] = top;
        block->left[lane] = left;
        block->bottom[lane] = bottom;
        block->right[lane] = right;
        block->area[lane] = area;
        picked[total++] = index;
    }
    free(heap);
    free(kept);
    return total;
}
