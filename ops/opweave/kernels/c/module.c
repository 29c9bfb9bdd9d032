#include "module.h"

#include <string.h>

int borrow(PyObject *object, Py_buffer *view, const char *name, int rank, const char *formats, int flags) {
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | flags) < 0) return 0;
    if (view->ndim == rank && strlen(view->format) == 1 && strchr(formats, view->format[0]) &&
        (uintptr_t)view->buf % (uintptr_t)view->itemsize == 0)
        return 1;
    PyErr_Format(PyExc_ValueError, "%s must be aligned, of rank %d and of a format in '%s'", name, rank, formats);
    return 0;
}

extern PyMethodDef recurrent_methods[];
extern PyMethodDef detection_methods[];
extern PyMethodDef forest_methods[];
extern PyMethodDef frames_methods[];
extern PyMethodDef json_methods[];
extern PyMethodDef integer_lstm_methods[];
extern PyMethodDef numbers_methods[];
extern PyMethodDef requests_methods[];
extern PyMethodDef rows_methods[];

static PyMethodDef *const tables[] = {
    recurrent_methods,
    detection_methods,
    forest_methods,
    frames_methods,
    json_methods,
    integer_lstm_methods,
    numbers_methods,
    requests_methods,
    rows_methods,
};

static struct PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    for (size_t i = 0; module && i < sizeof tables / sizeof *tables; i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0) Py_CLEAR(module);
    return module;
}
