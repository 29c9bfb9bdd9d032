/* Reads the bulk of a large JSON document without touching a Python object, so that the GIL can be released. */
#ifndef OPWEAVE_JSON_H
#define OPWEAVE_JSON_H

#include <stdint.h>

enum { JSON_MOST_DEPTH = 64 };

typedef enum { MARK_CUT, MARK_END, MARK_END_OF_NUMBERS } MarkKind;

/* A place in the array or object that opens at `container`: a comma to cut it at, or its closing bracket. */
typedef struct {
    int64_t container, at, kind;
} Mark;

/* Mark the containers longer than `piece` bytes, and a comma about every `piece` bytes inside them, in order of place.
   Without `cuts_numbers`, an array that holds only numbers, however nested, has no mark but its end.
   Returns the number of marks, or -1 if brackets do not match, nest too deeply or need more than `room` marks.
   Nothing else is validated. */
int64_t outline_json(const uint8_t *text, int64_t length, int64_t piece, int cuts_numbers, Mark *marks, int64_t room);

typedef struct {
    int64_t shape[JSON_MOST_DEPTH], count;
    int rank;
    int64_t misfit; /* where a number begins that the type cannot hold, or -1 */
} NumbersRead;

/* Read nested arrays of numbers as `format`: 'f', 'd', 'q' or 'Q'. `out` needs room for `length / 2` of them.
   Returns 0 on a misfit, on arrays that are empty or not rectangular, and on what is not valid JSON. */
int read_numbers(const uint8_t *text, int64_t length, char format, void *out, NumbersRead *read);

#endif
