/* Pixels are gathered into rows of 32-bit words, one byte a channel, so that all later steps are vector loops. */
#include "frames.h"

#include <stdlib.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define CHANNEL(word, index) ((int32_t)((word) >> (8 * (index)) & 255))

INLINE const uint8_t *row_of(const Resampling *job, int channel, int y) {
    return job->in[channel].data + (y >> (channel ? job->chroma_row_shift : 0)) * job->in[channel].row_stride;
}

typedef struct {
    int start, end;
} Span;

/* The columns whose two taps one 8-byte read holds: the channels lie side by side, and a third pixel follows. */
static Span paired_columns(const Resampling *job) {
    Span span = {0, 0};
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    const Plane *in = job->in;
    const int32_t *first = job->columns.first, *second = job->columns.second;
    if (job->channels != 3 || job->chroma_shift || job->chroma_row_shift) return span;
    if (in[0].column_stride != 3 && in[0].column_stride != 4) return span;
    for (int c = 1; c < 3; c++)
        if (in[c].data != in[0].data + c || in[c].row_stride != in[0].row_stride ||
            in[c].column_stride != in[0].column_stride)
            return span;
    while (span.start < job->columns.count && second[span.start] != first[span.start] + 1) span.start++;
    span.end = span.start;
    for (int x = span.start; x < job->columns.count && second[x] == first[x] + 1 && second[x] < job->width - 1; x++)
        span.end = x + 1;
#endif
    return span;
}

INLINE void gather_bytes(const Resampling *job, int y, const int32_t *at, Span span, uint32_t *restrict words) {
    const int shift = job->chroma_shift;
    const uint8_t *a = row_of(job, 0, y);
    const ptrdiff_t a_step = job->in[0].column_stride;
    if (job->channels == 1) {
        for (int x = span.start; x < span.end; x++) words[x] = a[at[x] * a_step];
        return;
    }
    const uint8_t *b = row_of(job, 1, y), *c = row_of(job, 2, y);
    const ptrdiff_t b_step = job->in[1].column_stride, c_step = job->in[2].column_stride;
    for (int x = span.start; x < span.end; x++) {
        const ptrdiff_t chroma = at[x] >> shift;
        words[x] = a[at[x] * a_step] | (uint32_t)b[chroma * b_step] << 8 | (uint32_t)c[chroma * c_step] << 16;
    }
}

/* The four corners around each cell of an output row. `pairs` has room for two rows. */
INLINE void gather_pairs(const Resampling *job, int y, Span span, ptrdiff_t step, uint64_t *restrict pairs,
                         uint32_t *restrict corners) {
    const uint8_t *top = row_of(job, 0, job->rows.first[y]), *bottom = row_of(job, 0, job->rows.second[y]);
    const int32_t *first = job->columns.first;
    const ptrdiff_t count = job->columns.count;
    if (!job->blend) {
        for (ptrdiff_t x = span.start; x < span.end; x++) memcpy(corners + x, top + first[x] * step, 4);
        return;
    }
    for (ptrdiff_t row = 0; row < 2; row++) {
        const uint8_t *source = row ? bottom : top;
#pragma GCC unroll 4
        for (ptrdiff_t x = span.start; x < span.end; x++) memcpy(pairs + row * count + x, source + first[x] * step, 8);
        uint32_t *restrict left = corners + 2 * row * count, *restrict right = left + count;
        for (ptrdiff_t x = span.start; x < span.end; x++) {
            left[x] = (uint32_t)pairs[row * count + x];
            right[x] = (uint32_t)(pairs[row * count + x] >> 8 * step);
        }
    }
}

INLINE void convert(const int32_t *matrix, uint32_t *restrict words, ptrdiff_t count) {
    uint32_t m[12];
    memcpy(m, matrix, sizeof m);
    for (ptrdiff_t x = 0; x < count; x++) {
        const uint32_t y = CHANNEL(words[x], 0), u = CHANNEL(words[x], 1), v = CHANNEL(words[x], 2);
        uint32_t word = 0;
        for (int c = 0; c < 3; c++) {
            int32_t level = (int32_t)(m[4 * c] * y + m[4 * c + 1] * u + m[4 * c + 2] * v + m[4 * c + 3]) >> 20;
            level = level < 0 ? 0 : level;
            word |= (uint32_t)(level > 255 ? 255 : level) << 8 * c;
        }
        words[x] = word;
    }
}

INLINE void blend(const uint32_t *corners, const int32_t *across, int32_t down, int channel, ptrdiff_t count,
                  int32_t *restrict levels) {
    for (ptrdiff_t x = 0; x < count; x++) {
        const int32_t a = CHANNEL(corners[x], channel), b = CHANNEL(corners[count + x], channel);
        const int32_t c = CHANNEL(corners[2 * count + x], channel), d = CHANNEL(corners[3 * count + x], channel);
        const int32_t top = across[x] * (b - a) + (a << 10), bottom = across[x] * (d - c) + (c << 10);
        levels[x] = (down * (bottom - top) + (top << 10) + (1 << 19)) >> 20;
    }
}

INLINE void look_up(const uint8_t *table, size_t size, const int32_t *levels, int count, uint8_t *out, ptrdiff_t step) {
    for (int x = 0; x < count; x++) memcpy(out + x * step, table + (size_t)levels[x] * size, size);
}

INLINE void store(const Resampling *job, int channel, int y, const int32_t *levels) {
    const int count = job->columns.count, size = job->item_size;
    const ptrdiff_t step = job->out[channel].column_stride;
    const uint8_t *table = job->table + channel * 256 * size;
    uint8_t *out = job->out[channel].data + y * job->out[channel].row_stride;
    if (job->affine && step == sizeof(float)) {
        const float mean = job->affine[2 * channel], scale = job->affine[2 * channel + 1];
        for (int x = 0; x < count; x++) {
            const float value = ((float)levels[x] - mean) * scale;
            memcpy(out + x * sizeof value, &value, sizeof value);
        }
    } else if (size == 1) look_up(table, 1, levels, count, out, step);
    else if (size == 2) look_up(table, 2, levels, count, out, step);
    else if (size == 4) look_up(table, 4, levels, count, out, step);
    else look_up(table, (size_t)size, levels, count, out, step);
}

VECTOR_CLONES int resample(const Resampling *job) {
    const ptrdiff_t count = job->columns.count;
    const int corner_count = job->blend ? 4 : 1;
    const Span paired = paired_columns(job), others[] = {{0, paired.start}, {paired.end, job->columns.count}};
    uint64_t *pairs = malloc(5 * (size_t)(count + 1) * sizeof *pairs);
    if (!pairs) return 0;
    uint32_t *corners = (uint32_t *)(pairs + 2 * count);
    int32_t *levels = (int32_t *)corners + 4 * count;

    for (int y = 0; y < job->rows.count; y++) {
        if (job->in[0].column_stride == 3) gather_pairs(job, y, paired, 3, pairs, corners);
        else gather_pairs(job, y, paired, 4, pairs, corners);
        for (int side = 0; side < 2; side++)
            for (int corner = 0; corner < corner_count && others[side].start < others[side].end; corner++)
                gather_bytes(job, (corner & 2 ? job->rows.second : job->rows.first)[y],
                             corner & 1 ? job->columns.second : job->columns.first, others[side],
                             corners + corner * count);
        if (job->matrix) convert(job->matrix, corners, corner_count * count);
        for (int channel = 0; channel < job->channels; channel++) {
            if (job->blend) blend(corners, job->columns.weight, job->rows.weight[y], channel, count, levels);
            else
                for (ptrdiff_t x = 0; x < count; x++) levels[x] = CHANNEL(corners[x], channel);
            store(job, channel, y, levels);
        }
    }
    free(pairs);
    return 1;
}
