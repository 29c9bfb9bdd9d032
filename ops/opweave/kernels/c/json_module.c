#include "module.h"

#include "json.h"

static PyObject *outline(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer text = {0}, marks = {0};
    PyObject *marks_object, *result = NULL;
    int piece, cuts_numbers;
    if (!PyArg_ParseTuple(args, "y*ipO", &text, &piece, &cuts_numbers, &marks_object)) return NULL;
    if (piece < 1) {
        PyErr_SetString(PyExc_ValueError, "piece must be positive");
    } else if (borrow(marks_object, &marks, "marks", 2, "lq", PyBUF_WRITABLE)) {
        int64_t count;
        Py_BEGIN_ALLOW_THREADS;
        count = outline_json(text.buf, text.len, piece, cuts_numbers, marks.buf, marks.len / (Py_ssize_t)sizeof(Mark));
        Py_END_ALLOW_THREADS;
        result = PyLong_FromLongLong(count);
    }
    PyBuffer_Release(&text);
    PyBuffer_Release(&marks);
    return result;
}

static PyObject *shape_of(const NumbersRead *read) {
    PyObject *shape = PyList_New(read->rank);
    for (int axis = 0; shape && axis < read->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(read->shape[axis]);
        if (!size || PyList_SetItem(shape, axis, size) < 0) Py_CLEAR(shape);
    }
    return shape;
}

static PyObject *numbers(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer text = {0}, out = {0};
    PyObject *out_object, *result = NULL;
    if (!PyArg_ParseTuple(args, "y*O", &text, &out_object)) return NULL;
    if (borrow(out_object, &out, "out", 1, "fdlqLQ", PyBUF_WRITABLE)) {
        char format = out.format[0] == 'l' ? 'q' : out.format[0] == 'L' ? 'Q' : out.format[0];
        if (out.shape[0] < text.len / 2 || out.itemsize != (format == 'f' ? 4 : 8)) {
            PyErr_SetString(PyExc_ValueError, "out must have room for a number in every two bytes");
        } else {
            NumbersRead read;
            int whole;
            Py_BEGIN_ALLOW_THREADS;
            whole = read_numbers(text.buf, text.len, format, out.buf, &read);
            Py_END_ALLOW_THREADS;
            result = whole ? shape_of(&read) : Py_BuildValue("LL", (long long)read.count, (long long)read.misfit);
        }
    }
    PyBuffer_Release(&text);
    PyBuffer_Release(&out);
    return result;
}

PyMethodDef json_methods[] = {
    {"outline_json", outline, METH_VARARGS, "Fill `marks` with rows of container, place and kind. Their count, or -1."},
    {"read_numbers", numbers, METH_VARARGS,
     "Fill `out` and return the shape as a list. Otherwise the index and place of a misfit, where -1 is no place."},
    {0},
};
