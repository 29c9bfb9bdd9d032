#include "module.h"

#include <limits.h>

#include "frames.h"

enum { IN = 0, OUT = 3, ROWS = 6, COLUMNS, MATRIX, TABLE, AFFINE, VIEW_COUNT };

static int refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return 0;
}

static int borrow_plane(PyObject *planes, int index, Py_buffer *view, Py_ssize_t item_size, int flags, Plane *plane) {
    if (PyObject_GetBuffer(PyTuple_GetItem(planes, index), view, PyBUF_STRIDES | flags) < 0) return 0;
    if (view->ndim != 2 || view->itemsize != item_size || view->shape[0] > INT_MAX || view->shape[1] > INT_MAX)
        return refuse("a plane must be a matrix, of bytes for an input and of the table's items for an output");
    *plane = (Plane){view->buf, view->strides[0], view->strides[1]};
    return 1;
}

/* Takes [3, count] taps, and gives the largest source cell that they read. */
static int borrow_taps(PyObject *object, Py_buffer *view, Taps *taps, int32_t *largest) {
    if (!borrow(object, view, "taps", 2, "i", 0)) return 0;
    if (view->shape[0] != 3 || view->shape[1] > INT_MAX / 8) return refuse("taps must be [3, count]");
    const int count = (int)view->shape[1];
    const int32_t *all = view->buf;
    *taps = (Taps){all, all + count, all + 2 * count, count};
    for (int i = 0; i < 3 * count; i++) {
        if (all[i] < 0 || (i >= 2 * count && all[i] > 1024)) return refuse("a tap or its weight is out of range");
        if (i < 2 * count && all[i] > *largest) *largest = all[i];
    }
    return 1;
}

static int describe(PyObject *args, Py_buffer *views, Resampling *job) {
    PyObject *in, *rows, *columns, *matrix, *table, *affine, *out;
    int32_t last_row = 0, last_column = 0;

    if (!PyArg_ParseTuple(args, "O!OOp(ii)OOOO!", &PyTuple_Type, &in, &rows, &columns, &job->blend,
                          &job->chroma_row_shift, &job->chroma_shift, &matrix, &table, &affine, &PyTuple_Type, &out) ||
        !borrow_taps(rows, &views[ROWS], &job->rows, &last_row) ||
        !borrow_taps(columns, &views[COLUMNS], &job->columns, &last_column) ||
        !borrow(table, &views[TABLE], "table", 3, "B", 0) ||
        (matrix != Py_None && !borrow(matrix, &views[MATRIX], "matrix", 2, "i", 0)) ||
        (affine != Py_None && !borrow(affine, &views[AFFINE], "affine", 2, "f", 0)))
        return 0;
    const Py_ssize_t channels = PyTuple_Size(in), *shape = views[TABLE].shape;
    if ((channels != 1 && channels != 3) || PyTuple_Size(out) != channels) return refuse("expected 1 or 3 channels");
    if ((job->chroma_row_shift | job->chroma_shift) & ~1) return refuse("a chroma shift must be 0 or 1");
    if (shape[0] != channels || shape[1] != 256 || shape[2] > 8)
        return refuse("the table must be [channels, 256, size]");
    if (matrix != Py_None && views[MATRIX].len != 12 * sizeof(int32_t)) return refuse("the matrix must be [3, 4]");
    if (affine != Py_None && (views[AFFINE].len != channels * 2 * (int)sizeof(float) || shape[2] != sizeof(float)))
        return refuse("affine must be [channels, 2], for a table of floats");
    job->channels = (int)channels;
    job->item_size = (int)shape[2];
    job->table = views[TABLE].buf;
    job->matrix = views[MATRIX].buf;
    job->affine = views[AFFINE].buf;

    for (int c = 0; c < channels; c++) {
        if (!borrow_plane(in, c, &views[IN + c], 1, 0, &job->in[c]) ||
            !borrow_plane(out, c, &views[OUT + c], job->item_size, PyBUF_WRITABLE, &job->out[c]))
            return 0;
        if (last_row >> (c ? job->chroma_row_shift : 0) >= views[IN + c].shape[0] ||
            last_column >> (c ? job->chroma_shift : 0) >= views[IN + c].shape[1])
            return refuse("a tap lies outside its plane");
        if (views[OUT + c].shape[0] != job->rows.count || views[OUT + c].shape[1] != job->columns.count)
            return refuse("an output plane must have one cell for each pair of taps");
    }
    job->width = (int)views[IN].shape[1];
    return 1;
}

static PyObject *resample_frame(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer views[VIEW_COUNT] = {{0}};
    Resampling job = {0};
    int done = 0;

    if (describe(args, views, &job)) {
        Py_BEGIN_ALLOW_THREADS
        done = resample(&job);
        Py_END_ALLOW_THREADS
        if (!done) PyErr_NoMemory();
    }
    for (int i = 0; i < VIEW_COUNT; i++) PyBuffer_Release(&views[i]);
    return done ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef frames_methods[] = {
    {"resample_frame", resample_frame, METH_VARARGS, "Fill `out` with a frame's converted and resized channels."},
    {NULL, NULL, 0, NULL},
};
