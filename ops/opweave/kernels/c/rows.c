#include "rows.h"

#include <string.h>

#include "kernels.h"

/* How many elements ahead a randomly placed cell is asked for, so that cache misses overlap. */
enum { AHEAD = 16 };

static inline int64_t id_at(Ids ids, int64_t i) {
    return ids.wide ? ((const int64_t *)ids.data)[i] : ((const int32_t *)ids.data)[i];
}

static inline void prefetch(const void *base, int64_t index, size_t size) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)index * size), 1);
}

/* Whether the first ids mostly repeat, as sorted ones do. A run of them is faster folded in a register. */
static int comes_in_runs(Ids ids) {
    int changes = 0;
    for (int64_t i = 1; i < ids.count && i <= 256; i++) changes += id_at(ids, i) != id_at(ids, i - 1);
    return changes < 32;
}

#define COMBINE(name, T, result)                                                                              \
    VECTOR_CLONES static int64_t name##_##T(void *target, int64_t rows, int64_t width, Ids ids,               \
                                            const void *updates) {                                            \
        T *restrict cells = target;                                                                           \
        const T *restrict given = updates;                                                                    \
        if (width == 1 && comes_in_runs(ids)) {                                                               \
            for (int64_t i = 0; i < ids.count;) {                                                             \
                int64_t id = id_at(ids, i);                                                                   \
                if ((uint64_t)id >= (uint64_t)rows) return i;                                                 \
                T a = cells[id];                                                                              \
                do {                                                                                          \
                    T b = given[i];                                                                           \
                    a = result;                                                                               \
                } while (++i < ids.count && id_at(ids, i) == id);                                             \
                cells[id] = a;                                                                                \
            }                                                                                                 \
            return ids.count;                                                                                 \
        }                                                                                                     \
        if (width == 1) {                                                                                     \
            for (int64_t i = 0; i < ids.count; i++) {                                                         \
                int64_t id = id_at(ids, i);                                                                   \
                if ((uint64_t)id >= (uint64_t)rows) return i;                                                 \
                if (i + AHEAD < ids.count) prefetch(cells, id_at(ids, i + AHEAD), sizeof(T));                 \
                T a = cells[id], b = given[i];                                                                \
                (void)a;                                                                                      \
                cells[id] = result;                                                                           \
            }                                                                                                 \
            return ids.count;                                                                                 \
        }                                                                                                     \
        for (int64_t i = 0; i < ids.count; i++) {                                                             \
            int64_t id = id_at(ids, i);                                                                       \
            if ((uint64_t)id >= (uint64_t)rows) return i;                                                     \
            if (i + AHEAD < ids.count) prefetch(cells, id_at(ids, i + AHEAD), sizeof(T) * (size_t)width);     \
            for (int64_t j = 0; j < width; j++) {                                                             \
                T a = cells[id * width + j], b = given[i * width + j];                                        \
                (void)a;                                                                                      \
                cells[id * width + j] = result;                                                               \
            }                                                                                                 \
        }                                                                                                     \
        return ids.count;                                                                                     \
    }

/* Integers are worked on as the unsigned type U, so that they wrap around. A NaN wins a maximum or a minimum. */
#define COMBINERS_OF(T, U, divide)                                                                            \
    COMBINE(assign, T, b)                                                                                     \
    COMBINE(add, T, (T)((U)a + (U)b))                                                                         \
    COMBINE(subtract, T, (T)((U)a - (U)b))                                                                    \
    COMBINE(multiply, T, (T)((U)a * (U)b))                                                                    \
    COMBINE(maximum, T, __builtin_expect(b != b, 0) ? b : b > a ? b : a)                                      \
    COMBINE(minimum, T, __builtin_expect(b != b, 0) ? b : b < a ? b : a)                                      \
    const Combine combine_##T[COMBINERS] = {assign_##T,  add_##T,     subtract_##T, multiply_##T,             \
                                            maximum_##T, minimum_##T, divide};

COMBINE(divide, float, a / b)
COMBINE(divide, double, a / b)
COMBINERS_OF(float, float, divide_float)
COMBINERS_OF(double, double, divide_double)
COMBINERS_OF(int32_t, uint32_t, NULL)
COMBINERS_OF(int64_t, uint64_t, NULL)

int64_t count_ids(Ids ids, int64_t *counts, int64_t rows) {
    for (int64_t i = 0; i < ids.count; i++) {
        int64_t id = id_at(ids, i);
        if ((uint64_t)id >= (uint64_t)rows) return i;
        counts[id]++;
    }
    return ids.count;
}

int64_t group_rows(Ids ids, const char *source, int64_t bytes, int64_t *next, int64_t rows, char *grouped) {
    for (int64_t i = 0; i < ids.count; i++) {
        int64_t id = id_at(ids, i);
        if ((uint64_t)id >= (uint64_t)rows || (uint64_t)next[id] >= (uint64_t)ids.count) return i;
        char *place = grouped + next[id]++ * bytes;
        /* A copy of a fixed size is one instruction. */
        if (bytes == 4) memcpy(place, source + i * 4, 4);
        else if (bytes == 8) memcpy(place, source + i * 8, 8);
        else memcpy(place, source + i * bytes, (size_t)bytes);
    }
    return ids.count;
}

static inline int64_t slot_of(int64_t key, int64_t slots) {
    uint64_t mixed = (uint64_t)key * 0x9E3779B97F4A7C15u;
    return (int64_t)(((mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93u >> 32) * (uint64_t)slots >> 32);
}

/* An open hash table of 1 + a key's number, with 0 for a free slot. Few distinct keys only touch its start. */
int64_t number_keys(Ids keys, int64_t *numbers, void *distinct, uint32_t *table) {
    Ids seen = {distinct, 0, keys.wide};
    int64_t most = keys.count * SLOTS_PER_KEY;
    for (int64_t i = 0, slots = 4096; i < keys.count; slots *= 16) {
        if (slots > most / 4) slots = most;
        memset(table, 0, (size_t)slots * sizeof *table);
        for (int64_t n = 0; n < seen.count; n++) {
            if (n + AHEAD < seen.count) prefetch(table, slot_of(id_at(seen, n + AHEAD), slots), sizeof *table);
            int64_t slot = slot_of(id_at(seen, n), slots);
            while (table[slot]) slot = slot + 1 < slots ? slot + 1 : 0;
            table[slot] = (uint32_t)n + 1;
        }
        for (; i < keys.count && seen.count * SLOTS_PER_KEY < slots; i++) {
            if (i + 2 * AHEAD < keys.count) {
                prefetch(table, slot_of(id_at(keys, i + 2 * AHEAD), slots), sizeof *table);
                prefetch(distinct, table[slot_of(id_at(keys, i + AHEAD), slots)], keys.wide ? 8 : 4);
            }
            int64_t key = id_at(keys, i), slot = slot_of(key, slots);
            while (table[slot] && id_at(seen, table[slot] - 1) != key) slot = slot + 1 < slots ? slot + 1 : 0;
            if (!table[slot]) {
                if (keys.wide) ((int64_t *)distinct)[seen.count] = key;
                else ((int32_t *)distinct)[seen.count] = (int32_t)key;
                table[slot] = (uint32_t)++seen.count;
            }
            numbers[i] = table[slot] - 1;
        }
    }
    return seen.count;
}
