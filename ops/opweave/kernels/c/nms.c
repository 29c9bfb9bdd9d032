/* Greedy non-maximum suppression. Its twin is `suppress_in_numpy` in detection.py. */
#include <stdlib.h>

#include "kernels.h"

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* Kept boxes are compared a block at a time: wide enough for vectors, short enough to stop early. */
enum { BLOCK = 32 };

#define REAL float
#define TYPED(name) name##_float
#include "nms_typed.h"
#undef REAL
#undef TYPED

#define REAL double
#define TYPED(name) name##_double
#include "nms_typed.h"
