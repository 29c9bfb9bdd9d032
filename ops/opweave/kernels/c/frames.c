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

/* How many leading columns may be read as whole words: the channels lie side by side, and a pixel follows. */
static int word_columns(const Resampling *job) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    const Plane *in = job->in;
    if (job->channels != 3 || job->chroma_shift || job->chroma_row_shift || in[0].column_stride < 3) return 0;
    for (int c = 1; c < 3; c++)
        if (in[c].data != in[0].data + c || in[c].row_stride != in[0].row_stride ||
            in[c].column_stride != in[0].column_stride)
            return 0;
    int count = 0;
    while (count < job->columns.count && job->columns.first[count] < job->width - 1 &&
           job->columns.second[count] < job->width - 1)
        count++;
    return count;
#else
    (void)job;
    return 0;
#endif
}

INLINE void gather_bytes(const Resampling *job, int y, const int32_t *at, int start, uint32_t *restrict words) {
    const int count = job->columns.count, shift = job->chroma_shift;
    const uint8_t *a = row_of(job, 0, y);
    const ptrdiff_t a_step = job->in[0].column_stride;
    if (job->channels == 1) {
        for (int x = start; x < count; x++) words[x] = a[at[x] * a_step];
        return;
    }
    const uint8_t *b = row_of(job, 1, y), *c = row_of(job, 2, y);
    const ptrdiff_t b_step = job->in[1].column_stride, c_step = job->in[2].column_stride;
    for (int x = start; x < count; x++) {
        const ptrdiff_t chroma = at[x] >> shift;
        words[x] = a[at[x] * a_step] | (uint32_t)b[chroma * b_step] << 8 | (uint32_t)c[chroma * c_step] << 16;
    }
}

/* The four corners around each cell of an output row. Reading both source rows together overlaps their cache misses. */
INLINE void gather_words(const Resampling *job, int y, int count, uint32_t *restrict corners) {
    const uint8_t *top = row_of(job, 0, job->rows.first[y]), *bottom = row_of(job, 0, job->rows.second[y]);
    const int next = y + 1 < job->rows.count ? y + 1 : y;
    const uint8_t *next_top = row_of(job, 0, job->rows.first[next]);
    const uint8_t *next_bottom = row_of(job, 0, job->rows.second[next]);
    const int32_t *first = job->columns.first, *second = job->columns.second;
    const ptrdiff_t step = job->in[0].column_stride, length = job->columns.count;
    if (!job->blend) {
        for (int x = 0; x < count; x++) memcpy(corners + x, top + first[x] * step, 4);
        return;
    }
    for (int x = 0; x < count; x++) {
        const ptrdiff_t left = first[x] * step, right = second[x] * step;
        __builtin_prefetch(next_top + left);
        __builtin_prefetch(next_bottom + left);
        memcpy(corners + x, top + left, 4);
        memcpy(corners + length + x, top + right, 4);
        memcpy(corners + 2 * length + x, bottom + left, 4);
        memcpy(corners + 3 * length + x, bottom + right, 4);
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
    const int corner_count = job->blend ? 4 : 1, as_words = word_columns(job);
    uint32_t *corners = malloc(5 * (size_t)(count + 1) * sizeof *corners);
    if (!corners) return 0;
    int32_t *levels = (int32_t *)corners + 4 * count;

    for (int y = 0; y < job->rows.count; y++) {
        gather_words(job, y, as_words, corners);
        for (int corner = 0; corner < corner_count; corner++)
            gather_bytes(job, (corner & 2 ? job->rows.second : job->rows.first)[y],
                         corner & 1 ? job->columns.second : job->columns.first, as_words, corners + corner * count);
        if (job->matrix) convert(job->matrix, corners, corner_count * count);
        for (int channel = 0; channel < job->channels; channel++) {
            if (job->blend) blend(corners, job->columns.weight, job->rows.weight[y], channel, count, levels);
            else
                for (ptrdiff_t x = 0; x < count; x++) levels[x] = CHANNEL(corners[x], channel);
            store(job, channel, y, levels);
        }
    }
    free(corners);
    return 1;
}
