#include "module.h"

#include "forest.h"

enum { X, NODES, TREES, COLUMNS, SETS, VALUES, SUMS, ARRAYS };

static PyObject *sum_leaves(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[ARRAYS], *result = NULL;
    Py_buffer views[ARRAYS] = {{0}};
    int status;

    if (!PyArg_ParseTuple(args, "OOOOOOO", given + X, given + NODES, given + TREES, given + COLUMNS, given + SETS,
                          given + VALUES, given + SUMS) ||
        !borrow(given[X], views + X, "features", 2, "f", 0) ||
        !borrow(given[NODES], views + NODES, "nodes", 2, "i", 0) ||
        !borrow(given[TREES], views + TREES, "trees", 2, "i", 0) ||
        !borrow(given[COLUMNS], views + COLUMNS, "columns", 2, "i", 0) ||
        !borrow(given[SETS], views + SETS, "sets", 1, "I", 0) ||
        !borrow(given[VALUES], views + VALUES, "values", 2, "d", 0) ||
        !borrow(given[SUMS], views + SUMS, "sums", 2, "d", PyBUF_WRITABLE))
        goto release;
    if (views[NODES].shape[1] != 3 || views[TREES].shape[1] != 2 || views[COLUMNS].shape[1] != 2 ||
        views[VALUES].shape[0] != views[NODES].shape[0] || views[VALUES].shape[1] < 1 ||
        views[SUMS].shape[0] != views[X].shape[0]) {
        PyErr_SetString(PyExc_ValueError, "the shapes of the forest's tables do not fit each other");
        goto release;
    }

    Forest forest = {
        .nodes = views[NODES].buf,     .node_count = (uint64_t)views[NODES].shape[0],
        .trees = views[TREES].buf,     .tree_count = (uint64_t)views[TREES].shape[0],
        .columns = views[COLUMNS].buf, .column_count = (uint64_t)views[COLUMNS].shape[0],
        .sets = views[SETS].buf,       .set_words = (uint64_t)views[SETS].shape[0],
        .values = views[VALUES].buf,   .leaf_width = (uint64_t)views[VALUES].shape[1],
    };
    Py_BEGIN_ALLOW_THREADS
    status = add_leaves(&forest, views[X].buf, (uint64_t)views[X].shape[0], (uint64_t)views[X].shape[1],
                        views[SUMS].buf, (uint64_t)views[SUMS].shape[1]);
    Py_END_ALLOW_THREADS
    if (status == FOREST_INCONSISTENT)
        PyErr_SetString(PyExc_ValueError, "an index in the forest's tables is out of range");
    else
        result = status == FOREST_NO_MEMORY ? PyErr_NoMemory() : Py_NewRef(Py_None);

release:
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(views + i);
    return result;
}

PyMethodDef forest_methods[] = {
    {"sum_leaves", sum_leaves, METH_VARARGS, "Add the leaves that each row reaches to its sums."},
    {NULL, NULL, 0, NULL},
};
