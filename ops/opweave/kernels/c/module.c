/* The Python face of the kernels: it checks the buffers, releases the GIL and calls them. */
#include <Python.h>
#include <string.h>

#include "kernels.h"

/* Borrow a C-contiguous, aligned array of `rank` axes whose struct format is one of the letters in `formats`. */
static int borrow(PyObject *object, Py_buffer *view, const char *name, int rank, const char *formats, int flags) {
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | flags) < 0) return 0;
    if (view->ndim == rank && strlen(view->format) == 1 && strchr(formats, view->format[0]) &&
        (uintptr_t)view->buf % (uintptr_t)view->itemsize == 0)
        return 1;
    PyErr_Format(PyExc_ValueError, "%s must be aligned, of rank %d and of a format in '%s'", name, rank, formats);
    return 0;
}

static PyObject *non_max_suppression(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *boxes_object, *scores_object, *picked_object, *result = NULL;
    Py_buffer boxes = {0}, scores = {0}, picked = {0};
    double iou_threshold, score_threshold;
    int64_t total;

    if (!PyArg_ParseTuple(args, "OOddO", &boxes_object, &scores_object, &iou_threshold, &score_threshold,
                          &picked_object) ||
        !borrow(boxes_object, &boxes, "boxes", 2, "fd", 0) ||
        !borrow(scores_object, &scores, "scores", 1, boxes.format, 0) ||
        !borrow(picked_object, &picked, "picked", 1, "lq", PyBUF_WRITABLE))
        goto release;
    if (boxes.shape[1] != 4 || boxes.shape[0] != scores.shape[0] || picked.itemsize != sizeof(int64_t)) {
        PyErr_SetString(PyExc_ValueError, "expected boxes [N, 4], scores [N] and int64 picked");
        goto release;
    }

    Py_BEGIN_ALLOW_THREADS
    total = boxes.format[0] == 'f'
        ? nms_float(boxes.buf, scores.buf, scores.shape[0], (float)iou_threshold, (float)score_threshold, picked.buf,
                    picked.shape[0])
        : nms_double(boxes.buf, scores.buf, scores.shape[0], iou_threshold, score_threshold, picked.buf,
                     picked.shape[0]);
    Py_END_ALLOW_THREADS
    result = total < 0 ? PyErr_NoMemory() : PyLong_FromLongLong(total);

release:
    PyBuffer_Release(&boxes);
    PyBuffer_Release(&scores);
    PyBuffer_Release(&picked);
    return result;
}

static PyMethodDef methods[] = {
    {"non_max_suppression", non_max_suppression, METH_VARARGS, "Fill `picked` with box indices; return their count."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
