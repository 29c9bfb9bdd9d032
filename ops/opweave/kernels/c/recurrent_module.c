#include "module.h"

#include "recurrent.h"

static int divides(const Py_buffer *offsets, Py_ssize_t rows) {
    const int64_t *at = offsets->buf;
    Py_ssize_t count = offsets->shape[0];
    if (offsets->itemsize != sizeof *at || count < 1 || at[0] != 0 || at[count - 1] != rows) return 0;
    for (Py_ssize_t i = 1; i < count; i++)
        if (at[i] < at[i - 1]) return 0;
    return 1;
}

static int has_shape(const Py_buffer *matrix, Py_ssize_t rows, Py_ssize_t columns) {
    return matrix->shape[0] == rows && matrix->shape[1] == columns;
}

static PyObject *gru(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { X, OFFSETS, GATES, CANDIDATE, FIRST, STATES, COUNT };
    PyObject *given[COUNT], *result = NULL;
    Py_buffer views[COUNT] = {{0}};
    GruForm form;
    int done;

    if (!PyArg_ParseTuple(args, "OOOOOOiippp", given, given + 1, given + 2, given + 3, given + 4, given + 5, &form.gate,
                          &form.candidate, &form.update_keeps, &form.reset_after, &form.reverse) ||
        !borrow(given[X], views + X, "x", 2, "f", 0) || !borrow(given[OFFSETS], views + OFFSETS, "offsets", 1, "lq", 0) ||
        !borrow(given[GATES], views + GATES, "gates", 2, "f", 0) ||
        !borrow(given[CANDIDATE], views + CANDIDATE, "candidate", 2, "f", 0) ||
        !borrow(given[FIRST], views + FIRST, "first", 2, "f", 0) ||
        !borrow(given[STATES], views + STATES, "states", 2, "f", PyBUF_WRITABLE))
        goto release;
    Py_ssize_t rows = views[STATES].shape[0], width = views[STATES].shape[1], sequences = views[OFFSETS].shape[0] - 1;
    if (!divides(views + OFFSETS, rows) || !has_shape(views + X, rows, 3 * width) ||
        !has_shape(views + GATES, width, 2 * width) || !has_shape(views + CANDIDATE, width, width) ||
        !has_shape(views + FIRST, sequences, width)) {
        PyErr_SetString(PyExc_ValueError, "the GRU's offsets, weights and states do not fit its input");
        goto release;
    }

    Py_BEGIN_ALLOW_THREADS
    done = chain_gru(views[X].buf, views[OFFSETS].buf, sequences, views[GATES].buf, views[CANDIDATE].buf,
                     views[FIRST].buf, width, form, views[STATES].buf);
    Py_END_ALLOW_THREADS
    result = done ? Py_NewRef(Py_None) : PyErr_NoMemory();

release:
    for (int i = 0; i < COUNT; i++) PyBuffer_Release(views + i);
    return result;
}

static PyObject *viterbi(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { EMISSIONS, OFFSETS, TRANSITIONS, PATH, COUNT };
    PyObject *given[COUNT], *result = NULL;
    Py_buffer views[COUNT] = {{0}};
    int done;

    if (!PyArg_ParseTuple(args, "OOOO", given, given + 1, given + 2, given + 3) ||
        !borrow(given[EMISSIONS], views + EMISSIONS, "emissions", 2, "f", 0) ||
        !borrow(given[OFFSETS], views + OFFSETS, "offsets", 1, "lq", 0) ||
        !borrow(given[TRANSITIONS], views + TRANSITIONS, "transitions", 2, "f", 0) ||
        !borrow(given[PATH], views + PATH, "path", 1, "lq", PyBUF_WRITABLE))
        goto release;
    Py_ssize_t rows = views[EMISSIONS].shape[0], tags = views[EMISSIONS].shape[1];
    if (tags < 1 || !divides(views + OFFSETS, rows) || !has_shape(views + TRANSITIONS, tags + 2, tags) ||
        views[PATH].shape[0] != rows || views[PATH].itemsize != sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "the offsets, transitions and path do not fit the emissions");
        goto release;
    }

    Py_BEGIN_ALLOW_THREADS
    done = chain_viterbi(views[EMISSIONS].buf, views[OFFSETS].buf, views[OFFSETS].shape[0] - 1, views[TRANSITIONS].buf,
                         tags, views[PATH].buf);
    Py_END_ALLOW_THREADS
    result = done ? Py_NewRef(Py_None) : PyErr_NoMemory();

release:
    for (int i = 0; i < COUNT; i++) PyBuffer_Release(views + i);
    return result;
}

PyMethodDef recurrent_methods[] = {
    {"gru", gru, METH_VARARGS, "Fill `states` with a GRU's state after each row."},
    {"viterbi", viterbi, METH_VARARGS, "Fill `path` with each row's tag on its sequence's best path."},
    {NULL, NULL, 0, NULL},
};
