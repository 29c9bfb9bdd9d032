/* Cuts an inference request into its outline, which most requests repeat, and the parts that vary: its id and its
   tensors' data. Each function gives up on anything unusual, and the general decoder then reads the whole request. */
#include "module.h"

#include <string.h>

#include "json.h"

enum { MOST_OUTLINE = 2048, MOST_JSON = 4096, MOST_PARTS = 64, MOST_COPIED = 1 << 15 };
/* Field numbers of ModelInferRequest, and protobuf's wire type for text, bytes and messages. */
enum { ID_FIELD = 3, RAW_INPUT_FIELD = 7, DELIMITED = 2 };
/* What stands in a JSON outline for the parts that were cut out. Neither byte may occur in JSON. */
enum { DATA_MARK = 0, ID_MARK = 1 };

typedef struct {
    const char *start;
    Py_ssize_t size;
} Span;

typedef struct {
    char outline[MOST_OUTLINE];
    Py_ssize_t size, count;
    Span id, parts[MOST_PARTS];
} Cut;

static void begin(Cut *cut) {
    cut->size = cut->count = 0;
    cut->id = (Span){NULL, 0};
}

static int keep(Cut *cut, const char *start, Py_ssize_t size) {
    if (size > MOST_OUTLINE - cut->size) return 0;
    memcpy(cut->outline + cut->size, start, (size_t)size);
    cut->size += size;
    return 1;
}

static int cut_out(Cut *cut, const char *start, Py_ssize_t size) {
    if (cut->count == MOST_PARTS) return 0;
    cut->parts[cut->count++] = (Span){start, size};
    return 1;
}

/* A copy of a small part, and a read-only view of a large one. `start` is where the bytes of `whole` begin. */
static PyObject *part_of(PyObject *whole, const char *start, Span part) {
    if (part.size <= MOST_COPIED) return PyBytes_FromStringAndSize(part.start, part.size);
    PyObject *view = PyMemoryView_FromObject(whole);
    PyObject *slice = view ? PySequence_GetSlice(view, part.start - start, part.start - start + part.size) : NULL;
    PyObject *read_only = slice ? PyObject_CallMethod(slice, "toreadonly", NULL) : NULL;
    Py_XDECREF(view);
    Py_XDECREF(slice);
    return read_only;
}

/* (outline, id or None, parts), or None if the id is not UTF-8. */
static PyObject *result_of(const Cut *cut, PyObject *whole, const char *start) {
    PyObject *id = cut->id.start ? PyUnicode_DecodeUTF8(cut->id.start, cut->id.size, NULL) : Py_NewRef(Py_None);
    if (!id) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *outline = PyBytes_FromStringAndSize(cut->outline, cut->size), *parts = PyList_New(cut->count);
    for (Py_ssize_t i = 0; parts && i < cut->count; i++) {
        PyObject *part = part_of(whole, start, cut->parts[i]);
        if (!part || PyList_SetItem(parts, i, part) < 0) Py_CLEAR(parts);
    }
    PyObject *result = outline && parts ? PyTuple_Pack(3, outline, id, parts) : NULL;
    Py_DECREF(id);
    Py_XDECREF(outline);
    Py_XDECREF(parts);
    return result;
}

/* Every field of ModelInferRequest is delimited and has a tag of one byte. */
static int cut_message(const char *data, Py_ssize_t length, Cut *cut) {
    for (Py_ssize_t at = 0; at < length;) {
        Py_ssize_t field = at;
        uint8_t tag = (uint8_t)data[at++], byte = 0x80;
        int64_t size = 0;
        if (tag > 0x7F || (tag & 7) != DELIMITED) return 0;
        for (int shift = 0; byte & 0x80; shift += 7) {
            if (at == length || shift > 28) return 0;
            byte = (uint8_t)data[at++];
            size |= (int64_t)(byte & 0x7F) << shift;
        }
        if (size > length - at) return 0;
        if (tag >> 3 == ID_FIELD) {
            if (cut->id.start) return 0;
            cut->id = (Span){data + at, size};
        } else if (!(tag >> 3 == RAW_INPUT_FIELD ? cut_out(cut, data + at, size)
                                                 : keep(cut, data + field, at + size - field))) {
            return 0;
        }
        at += size;
    }
    return 1;
}

/* Where the value of the member `key` begins, if such a member is at `at` and its value opens with `first`. Else 0. */
static Py_ssize_t value_of(const char *text, Py_ssize_t at, Py_ssize_t length, const char *key, char first) {
    Py_ssize_t size = (Py_ssize_t)strlen(key);
    if (length - at < size || memcmp(text + at, key, (size_t)size)) return 0;
    for (at += size; at < length && text[at] == ' ';) at++;
    return at < length && text[at] == first ? at : 0;
}

/* The quote that ends the string which opens at `at`, or 0 if it has an escape or a control character. */
static Py_ssize_t plain_string_end(const char *text, Py_ssize_t at, Py_ssize_t length) {
    while (++at < length && text[at] != '"')
        if (text[at] == '\\' || (uint8_t)text[at] < ' ') return 0;
    return at < length ? at : 0;
}

/* The bracket that closes the array which opens at `at`, or 0. `pack_numbers` checks what lies between. */
static Py_ssize_t array_end(const char *text, Py_ssize_t at, Py_ssize_t length) {
    for (int depth = 0;;) {
        const char *close = memchr(text + at, ']', (size_t)(length - at));
        if (!close) return 0;
        for (const char *open = text + at; (open = memchr(open, '[', (size_t)(close - open))); open++) depth++;
        if (!--depth) return close - text;
        at = close - text + 1;
    }
}

static int cut_json(const char *text, Py_ssize_t length, Cut *cut) {
    static const char data_mark = DATA_MARK, id_mark = ID_MARK;
    Py_ssize_t kept = 0, start, end;
    for (Py_ssize_t at = 0; at < length; at++) {
        if (text[at] == DATA_MARK || text[at] == ID_MARK) return 0;
        if (text[at] != '"') continue;
        const char *mark;
        if ((start = value_of(text, at, length, "\"data\":", '['))) {
            if (!(end = array_end(text, start, length)) || !cut_out(cut, text + start, end + 1 - start)) return 0;
            mark = &data_mark;
        } else if (!cut->id.start && (start = value_of(text, at, length, "\"id\":", '"'))) {
            if (!(end = plain_string_end(text, start, length))) return 0;
            cut->id = (Span){text + start + 1, end - start - 1};
            mark = &id_mark;
        } else if ((at = plain_string_end(text, at, length))) {
            continue;
        } else {
            return 0;
        }
        if (!keep(cut, text + kept, start - kept) || !keep(cut, mark, 1)) return 0;
        kept = (at = end) + 1;
    }
    return keep(cut, text + kept, length - kept);
}

static PyObject *cut_with(int (*cutter)(const char *, Py_ssize_t, Cut *), PyObject *object, Py_ssize_t most) {
    Py_buffer view;
    Cut cut;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0) return NULL;
    begin(&cut);
    int is_usual = view.len <= most && cutter(view.buf, view.len, &cut);
    PyObject *result = is_usual ? result_of(&cut, object, view.buf) : Py_NewRef(Py_None);
    PyBuffer_Release(&view);
    return result;
}

static PyObject *cut_infer_message(PyObject *Py_UNUSED(module), PyObject *data) {
    return cut_with(cut_message, data, PY_SSIZE_T_MAX);
}

static PyObject *cut_infer_json(PyObject *Py_UNUSED(module), PyObject *text) {
    return cut_with(cut_json, text, MOST_JSON);
}

static PyObject *pack_numbers(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    char *text;
    Py_ssize_t length;
    if (count != 2) return PyErr_Format(PyExc_TypeError, "it takes a text and a format");
    const char *format = PyBytes_AsString(args[1]);
    if (!format || PyBytes_AsStringAndSize(args[0], &text, &length) < 0) return NULL;
    if (!*format || !strchr("fdqQ", *format)) return PyErr_Format(PyExc_ValueError, "the format must be in 'fdqQ'");
    union {
        float narrow[MOST_JSON / 2];
        double wide[MOST_JSON / 2];
        uint64_t whole[MOST_JSON / 2];
    } out;
    NumbersRead read;
    if (length > MOST_JSON || !read_numbers((const uint8_t *)text, length, *format, &out, &read)) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize((const char *)&out, read.count * (*format == 'f' ? 4 : 8));
}

PyMethodDef requests_methods[] = {
    {"cut_infer_message", cut_infer_message, METH_O, "A ModelInferRequest's outline, id and raw inputs, or None."},
    {"cut_infer_json", cut_infer_json, METH_O, "A small JSON request's outline, id and `data` arrays, or None."},
    {"pack_numbers", (PyCFunction)(void (*)(void))pack_numbers, METH_FASTCALL,
     "The bytes of a short JSON array of numbers, in a struct format. None unless each number is valid and fits."},
    {0},
};
