/* Crop, convert, resize and normalise a frame in one pass, a row at a time. */
#ifndef OPWEAVE_FRAMES_H
#define OPWEAVE_FRAMES_H

#include <stddef.h>
#include <stdint.h>

/* One channel of an image. The strides are in bytes. */
typedef struct {
    uint8_t *data;
    ptrdiff_t row_stride, column_stride;
} Plane;

/* For each output cell on one axis: the two source cells, and the second one's weight out of 1024. */
typedef struct {
    const int32_t *first, *second, *weight;
    int count;
} Taps;

typedef struct {
    int channels; /* 1 or 3 */
    Plane in[3], out[3];
    int width;                          /* of the first channel */
    int chroma_row_shift, chroma_shift; /* how much smaller the other two are */
    Taps rows, columns;
    int blend;             /* whether the second taps count */
    const int32_t *matrix; /* [3][4] in steps of 2^-20, the last column an offset; or NULL for no conversion */
    const uint8_t *table;  /* [channels][256] results, of `item_size` bytes each */
    int item_size;
    const float *affine; /* [channels][2] mean and scale that give the same as a float table; or NULL */
} Resampling;

/* Every tap must lie inside its plane. Returns 0 when out of memory. */
int resample(const Resampling *job);

#endif
