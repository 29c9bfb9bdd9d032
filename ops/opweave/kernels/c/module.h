/* The Python face of the kernels. Each `*_module.c` checks its buffers, releases the GIL and calls a kernel. */
#ifndef OPWEAVE_MODULE_H
#define OPWEAVE_MODULE_H

#include <Python.h>

/* Borrow a C-contiguous, aligned array of `rank` axes whose struct format is one of the letters in `formats`.
   Returns 0 with an exception set if it is not one. The view must start zeroed, and be released either way. */
int borrow(PyObject *object, Py_buffer *view, const char *name, int rank, const char *formats, int flags);

#endif
