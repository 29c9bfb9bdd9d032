/* The kernels. They touch no Python object, so they are called with the GIL released. */
#ifndef OPWEAVE_KERNELS_H
#define OPWEAVE_KERNELS_H

#include <stdint.h>

/* One portable loop, compiled for each vector width; the loader picks the widest that the CPU has.
   That needs glibc's indirect functions. Elsewhere the baseline (NEON on arm64) is what runs. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTOR_CLONES __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTOR_CLONES
#endif

/* Write the indices of at most `limit` boxes to `picked` and return their count, or -1 when out of memory. */
int64_t nms_float(const float *boxes, const float *scores, int64_t count, float iou_threshold, float score_threshold,
                  int64_t *picked, int64_t limit);
int64_t nms_double(const double *boxes, const double *scores, int64_t count, double iou_threshold,
                   double score_threshold, int64_t *picked, int64_t limit);

#endif
