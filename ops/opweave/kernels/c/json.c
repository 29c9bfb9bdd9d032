#include "json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* Inlined into `read_as`, a number stays in registers, and the tests of its format fall away. */
#define INLINED __attribute__((always_inline)) static inline

enum { BLOCK = 64, MOST_DIGITS = 800 };

static inline int is_digit(uint8_t c) { return (uint8_t)(c - '0') < 10; }

static inline int is_space(uint8_t c) { return (c == ' ') | (c == '\n') | (c == '\r') | (c == '\t'); }

static inline int is_in_numbers(uint8_t c) {
    return ((uint8_t)(c - '+') <= '9' - '+') | ((c | 0x20) == 'e') | (c <= ' ');
}

/* The start of the first block before `limit` that holds anything but numbers, commas and spaces. */
VECTOR_CLONES static int64_t skip_numbers(const uint8_t *text, int64_t at, int64_t limit) {
    for (; at + BLOCK <= limit; at += BLOCK) {
        uint8_t all = 1;
        for (int i = 0; i < BLOCK; i++) all &= (uint8_t)is_in_numbers(text[at + i]);
        if (!all) break;
    }
    return at;
}

/* The place of the quote that ends the string which opens at `at`, or `length`. */
static int64_t end_of_string(const uint8_t *text, int64_t at, int64_t length) {
    for (const uint8_t *quote; (quote = memchr(text + at + 1, '"', (size_t)(length - at - 1)));) {
        int64_t slashes = 0;
        at = quote - text;
        while (text[at - 1 - slashes] == '\\') slashes++;
        if (slashes % 2 == 0) return at;
    }
    return length;
}

int64_t outline_json(const uint8_t *text, int64_t length, int64_t piece, int cuts_numbers, Mark *marks, int64_t room) {
    struct {
        int64_t start, last_cut, first_mark;
        int only_numbers;
    } stack[JSON_MOST_DEPTH + 1] = {{0, length, 0, 0}}, *top = stack;
    int64_t count = 0, next_skip = 0;
    for (int64_t at = 0; at < length; at++) {
        if (at >= next_skip) {
            int64_t next_cut = top->last_cut + piece;
            at = skip_numbers(text, at, next_cut < length ? next_cut : length - 1);
            next_skip = at + BLOCK;
        }
        uint8_t c = text[at];
        if (c == ',' && at - top->last_cut >= piece) {
            if (count == room) return -1;
            marks[count++] = (Mark){top->start, at, MARK_CUT};
            top->last_cut = at;
        } else if (is_in_numbers(c)) {
            continue;
        } else if (c == '[' || c == '{') {
            if (top == stack + JSON_MOST_DEPTH) return -1;
            top++;
            top->start = top->last_cut = at;
            top->first_mark = count;
            top->only_numbers = c == '[';
        } else if (c == ']' || c == '}') {
            /* In ASCII, each closing bracket is two places after its opening one. */
            if (top == stack || text[top->start] + 2 != c) return -1;
            if (at - top->start >= piece) {
                if (top->only_numbers && !cuts_numbers) count = top->first_mark;
                if (count == room) return -1;
                marks[count++] = (Mark){top->start, at, top->only_numbers ? MARK_END_OF_NUMBERS : MARK_END};
            }
            top[-1].only_numbers &= top->only_numbers;
            top--;
        } else {
            if (c == '"') at = end_of_string(text, at, length);
            /* The letters of NaN and Infinity. Each of null, true and false has another. */
            if (!strchr("NaInfity", c)) top->only_numbers = 0;
        }
    }
    return top == stack ? count : -1;
}

/* A number as it is written: digits * 10^exponent. */
typedef struct {
    const uint8_t *first, *last; /* its digits and its point */
    uint64_t digits;             /* modulo 2^64 */
    int64_t exponent, length;    /* `length` counts the digits, without zeros in front */
    int negative, is_plain_integer;
} Decimal;

static const uint64_t whole_powers_of_ten[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000};

/* Eight digits, the first in the lowest byte: neighbours are merged into pairs, pairs into fours, and fours into one. */
static inline uint64_t value_of_digits(uint64_t word) {
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
    return (word * 10000 + (word >> 32)) & 0xFFFFFFFF;
}

/* Signs, first digits and lengths vary at random from number to number, and a wrong guess at a branch costs as much as
   half a number. So the usual path, from here to `store`, tests them without branching: with & rather than &&. */
INLINED const uint8_t *scan_digits(const uint8_t *at, const uint8_t *end, uint64_t *digits) {
    uint64_t value = *digits;
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    for (uint64_t word; end - at >= 8; at += 8) {
        memcpy(&word, at, 8);
        word ^= 0x3030303030303030;
        uint64_t others = (word | (word + 0x0606060606060606)) & 0xF0F0F0F0F0F0F0F0;
        if (others) {
            int count = __builtin_ctzll(others) / 8;
            /* Two shifts, because one of 64 bits is not defined. */
            *digits = value * whole_powers_of_ten[count] + value_of_digits(word << 8 << (56 - 8 * count));
            return at + count;
        }
        value = value * 100000000 + value_of_digits(word);
    }
#endif
    for (; at < end && is_digit(*at); at++) value = value * 10 + (uint64_t)(*at - '0');
    *digits = value;
    return at;
}

/* Returns the place after the number, or NULL if JSON does not allow what is there. `at` is its first digit. */
INLINED const uint8_t *scan_decimal(const uint8_t *at, const uint8_t *end, Decimal *number) {
    const uint8_t *first = number->first = at;
    if (end - at > 1 && at[1] == '.') {
        number->digits = (uint64_t)(*at++ - '0');
    } else {
        at = scan_digits(at, end, &number->digits);
        if ((*first == '0') & (at - first > 1)) return NULL;
    }
    number->length = at - first - (*first == '0');
    const uint8_t *after_integer = at;
    if (at < end && *at == '.') {
        const uint8_t *fraction = ++at;
        at = scan_digits(at, end, &number->digits);
        if (at == fraction) return NULL;
        number->exponent = fraction - at;
        if (!number->length & (at - fraction > 19))
            while (fraction < at && *fraction == '0') fraction++;
        number->length += at - fraction;
    }
    number->last = at;
    if (at < end && (*at | 0x20) == 'e') {
        int downwards = ++at < end && *at == '-';
        at += at < end && (*at == '-' || *at == '+');
        const uint8_t *start = at;
        int64_t power = 0;
        for (; at < end && is_digit(*at); at++) power = power < INT64_C(1) << 40 ? power * 10 + (*at - '0') : power;
        if (at == start) return NULL;
        number->exponent += downwards ? -power : power;
    }
    number->is_plain_integer = at == after_integer;
    return at;
}

/* strtod rounds correctly. It gets no decimal point, since the locale decides what that looks like. */
__attribute__((cold, noinline)) static double exact_double(const uint8_t *first, const uint8_t *last, int64_t exponent) {
    char text[MOST_DIGITS + 32];
    int64_t count = 0;
    for (const uint8_t *at = first; at < last; at++) {
        if (*at == '.' || (*at == '0' && !count)) continue;
        if (count < MOST_DIGITS) {
            text[count++] = (char)*at;
        } else {
            /* Digits this far out only matter in whether any is not zero. */
            exponent++;
            if (*at != '0') text[count - 1] = '1';
        }
    }
    snprintf(text + count, 32, "0e%lld", (long long)exponent - 1);
    return strtod(text, NULL);
}

static const double powers_of_ten[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                       1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

/* The nearest double; or with `for_float`, one that rounds to the same float as the nearest does. */
INLINED double magnitude(const Decimal *number, int for_float) {
    if (number->length > 19 || number->exponent < -22 || number->exponent > 22)
        return exact_double(number->first, number->last, number->exponent);
    double digits = (double)number->digits;
    double value = number->exponent < 0 ? digits / powers_of_ten[-number->exponent]
                                        : digits * powers_of_ten[number->exponent];
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    int64_t from_half_way = (int64_t)(bits & ((1 << 29) - 1)) - (1 << 28);
    /* With both operands exact there is one rounding, which is the right one. Otherwise it is off by two steps at
       most, which a float only notices half way between two of its values. */
    int is_right = (number->digits <= UINT64_C(1) << 53) | (for_float & ((uint64_t)(from_half_way + 4) > 8));
    return is_right ? value : exact_double(number->first, number->last, number->exponent);
}

INLINED int store_float(double value, char format, void *out, int64_t index) {
    if (format == 'd') {
        ((double *)out)[index] = value;
        return 1;
    }
    /* From half way between the largest float and 2^128, a finite number would round to infinity. */
    if (format != 'f' || (isfinite(value) && fabs(value) >= 0x1.ffffffp127)) return 0;
    ((float *)out)[index] = (float)value;
    return 1;
}

INLINED int store(const Decimal *number, char format, void *out, int64_t index) {
    if (format == 'f' || format == 'd') {
        double value = magnitude(number, format == 'f');
        /* An integer has no negative zero. */
        int negative = number->negative & !(number->is_plain_integer & (value == 0));
        return isfinite(value) && store_float(copysign(value, 0.5 - negative), format, out, index);
    }
    uint64_t whole = number->digits;
    if (!number->is_plain_integer) {
        double value = magnitude(number, 0);
        if (value >= 0x1p53 || value != floor(value)) return 0;
        whole = (uint64_t)value;
    } else if (number->length > 20 || (number->length == 20 && memcmp(number->first, "18446744073709551615", 20) > 0)) {
        return 0;
    }
    if (whole > (format == 'q' ? (uint64_t)INT64_MAX + (uint64_t)number->negative : number->negative ? 0 : UINT64_MAX))
        return 0;
    ((uint64_t *)out)[index] = number->negative ? 0 - whole : whole;
    return 1;
}

/* Returns the place after the number, or NULL. */
INLINED const uint8_t *read_number(const uint8_t *at, const uint8_t *end, char format, void *out, int64_t index,
                                   int *fits) {
    Decimal number = {.negative = *at == '-'};
    at += number.negative;
    if (at < end && is_digit(*at)) {
        if ((at = scan_decimal(at, end, &number))) *fits = store(&number, format, out, index);
        return at;
    }
    if (end - at >= 8 && !memcmp(at, "Infinity", 8)) {
        *fits = store_float(number.negative ? -INFINITY : INFINITY, format, out, index);
        return at + 8;
    }
    if (number.negative || end - at < 3 || memcmp(at, "NaN", 3)) return NULL;
    *fits = store_float(NAN, format, out, index);
    return at + 3;
}

INLINED int read_as(const uint8_t *text, int64_t length, char format, void *out, NumbersRead *read) {
    const uint8_t *at = text, *end = text + length;
    int64_t items[JSON_MOST_DEPTH], count = 0;
    int depth = 0;
    *read = (NumbersRead){.misfit = -1};
    for (;;) {
        /* A value is due: any number of opening brackets, and then a number at the full depth. */
        for (; at < end && (is_space(*at) || *at == '['); at++) {
            if (*at != '[') continue;
            if (depth == JSON_MOST_DEPTH) return 0;
            items[depth++] = 0;
        }
        if (!count) read->rank = depth;
        if (at == end || !depth || depth != read->rank || count >= length / 2) return 0;
        const uint8_t *after;
        int64_t before = count;
        for (;;) {
            int fits = 1;
            after = read_number(at, end, format, out, count, &fits);
            if (!fits) read->misfit = at - text, read->count = count;
            if (!after || !fits) return 0;
            /* Most numbers are followed by a comma, perhaps a space, and the next one. */
            if (++count >= length / 2 || end - after < 3 || *after != ',') break;
            at = after + 1;
            if (*at == ' ') at++;
            if ((uint8_t)(*at - '-') > '9' - '-') break;
        }
        items[depth - 1] += count - before;
        for (at = after; at < end && *at != ','; at++) {
            if (is_space(*at)) continue;
            if (*at != ']') return 0;
            depth--;
            if (read->shape[depth] && read->shape[depth] != items[depth]) return 0;
            read->shape[depth] = items[depth];
            if (!depth) return read->count = count, at + 1 == end;
            items[depth - 1]++;
        }
        if (at++ == end) return 0;
    }
}

int read_numbers(const uint8_t *text, int64_t length, char format, void *out, NumbersRead *read) {
    return format == 'f' ? read_as(text, length, 'f', out, read) : read_as(text, length, format, out, read);
}
