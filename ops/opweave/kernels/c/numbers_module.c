/* Python numbers to floats. It reads Python objects, so it keeps the GIL. */
#include "module.h"

#include <math.h>
#include <string.h>

static PyObject *pack_floats(PyObject *Py_UNUSED(module), PyObject *values) {
    if (!PyList_CheckExact(values)) Py_RETURN_NONE;
    Py_ssize_t count = PyList_Size(values);
    PyObject *packed = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(float));
    if (!packed) return NULL;
    char *out = PyBytes_AsString(packed);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *value = PyList_GetItem(values, i);
        /* Exact types: a bool is an int to Python, and a subclass could run code that changes the list. */
        double wide = PyFloat_CheckExact(value) ? PyFloat_AsDouble(value)
                      : PyLong_CheckExact(value) ? PyLong_AsDouble(value)
                                                 : NAN;
        float narrow = (float)wide;
        if (!isfinite(narrow) || (wide == -1 && PyErr_Occurred())) {
            PyErr_Clear();
            Py_DECREF(packed);
            Py_RETURN_NONE;
        }
        memcpy(out + i * (Py_ssize_t)sizeof narrow, &narrow, sizeof narrow);
    }
    return packed;
}

PyMethodDef numbers_methods[] = {
    {"pack_floats", pack_floats, METH_O, "The float32 bytes of a list of numbers. None unless each is a finite one."},
    {0},
};
