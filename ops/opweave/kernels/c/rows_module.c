#include "module.h"

#include "rows.h"

static Ids ids_of(const Py_buffer *view) { return (Ids){view->buf, view->shape[0], view->itemsize == 8}; }

static int expect(int holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

static PyObject *combine(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *target_object, *ids_object, *updates_object, *result = NULL;
    Py_buffer target = {0}, ids = {0}, updates = {0};
    int combiner;

    if (PyArg_ParseTuple(args, "OOOi", &target_object, &ids_object, &updates_object, &combiner) &&
        borrow(target_object, &target, "target", 2, "fdilq", PyBUF_WRITABLE) &&
        borrow(ids_object, &ids, "ids", 1, "ilq", 0) &&
        borrow(updates_object, &updates, "updates", 2, target.format, 0) &&
        expect(updates.shape[0] == ids.shape[0] && updates.shape[1] == target.shape[1],
               "expected one row of updates for each id, as wide as the target")) {
        const Combine *typed = target.format[0] == 'f'   ? combine_float
                               : target.format[0] == 'd' ? combine_double
                               : target.itemsize == 4    ? combine_int32_t
                                                         : combine_int64_t;
        if (expect(combiner >= 0 && combiner < COMBINERS && typed[combiner], "there is no such combiner")) {
            int64_t handled;
            Py_BEGIN_ALLOW_THREADS
            handled = typed[combiner](target.buf, target.shape[0], target.shape[1], ids_of(&ids), updates.buf);
            Py_END_ALLOW_THREADS
            result = PyLong_FromLongLong(handled);
        }
    }
    PyBuffer_Release(&target);
    PyBuffer_Release(&ids);
    PyBuffer_Release(&updates);
    return result;
}

static PyObject *count(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ids_object, *counts_object, *result = NULL;
    Py_buffer ids = {0}, counts = {0};

    if (PyArg_ParseTuple(args, "OO", &ids_object, &counts_object) && borrow(ids_object, &ids, "ids", 1, "ilq", 0) &&
        borrow(counts_object, &counts, "counts", 1, "lq", PyBUF_WRITABLE) &&
        expect(counts.itemsize == 8, "expected int64 counts")) {
        int64_t handled;
        Py_BEGIN_ALLOW_THREADS
        handled = count_ids(ids_of(&ids), counts.buf, counts.shape[0]);
        Py_END_ALLOW_THREADS
        result = PyLong_FromLongLong(handled);
    }
    PyBuffer_Release(&ids);
    PyBuffer_Release(&counts);
    return result;
}

static PyObject *group(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ids_object, *source_object, *starts_object, *grouped_object, *result = NULL;
    Py_buffer ids = {0}, source = {0}, starts = {0}, grouped = {0};

    if (PyArg_ParseTuple(args, "OOOO", &ids_object, &source_object, &starts_object, &grouped_object) &&
        borrow(ids_object, &ids, "ids", 1, "ilq", 0) && borrow(source_object, &source, "source", 2, "B", 0) &&
        borrow(starts_object, &starts, "starts", 1, "lq", PyBUF_WRITABLE) &&
        borrow(grouped_object, &grouped, "grouped", 2, "B", PyBUF_WRITABLE) &&
        expect(source.shape[0] == ids.shape[0] && grouped.len == source.len && starts.itemsize == 8,
               "expected one row for each id, room for all of them, and int64 starts")) {
        int64_t handled;
        Py_BEGIN_ALLOW_THREADS
        handled = group_rows(ids_of(&ids), source.buf, source.shape[1], starts.buf, starts.shape[0], grouped.buf);
        Py_END_ALLOW_THREADS
        result = PyLong_FromLongLong(handled);
    }
    PyBuffer_Release(&ids);
    PyBuffer_Release(&source);
    PyBuffer_Release(&starts);
    PyBuffer_Release(&grouped);
    return result;
}

static PyObject *number(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *keys_object, *numbers_object, *distinct_object, *table_object, *result = NULL;
    Py_buffer keys = {0}, numbers = {0}, distinct = {0}, table = {0};

    if (PyArg_ParseTuple(args, "OOOO", &keys_object, &numbers_object, &distinct_object, &table_object) &&
        borrow(keys_object, &keys, "keys", 1, "ilq", 0) &&
        borrow(numbers_object, &numbers, "numbers", 1, "lq", PyBUF_WRITABLE) &&
        borrow(distinct_object, &distinct, "distinct", 1, keys.format, PyBUF_WRITABLE) &&
        borrow(table_object, &table, "table", 1, "I", PyBUF_WRITABLE) &&
        expect(table.shape[0] / SLOTS_PER_KEY >= keys.shape[0], "the table is too small") &&
        expect(keys.shape[0] < 1 << 30 && numbers.len / 8 == keys.shape[0] && distinct.len == keys.len,
               "expected under 2^30 keys, an int64 number for each, and room for all to be distinct")) {
        int64_t total;
        Py_BEGIN_ALLOW_THREADS
        total = number_keys(ids_of(&keys), numbers.buf, distinct.buf, table.buf);
        Py_END_ALLOW_THREADS
        result = PyLong_FromLongLong(total);
    }
    PyBuffer_Release(&keys);
    PyBuffer_Release(&numbers);
    PyBuffer_Release(&distinct);
    PyBuffer_Release(&table);
    return result;
}

PyMethodDef rows_methods[] = {
    {"combine_rows", combine, METH_VARARGS, "Fold updates into their rows; return how many ids were in range."},
    {"count_ids", count, METH_VARARGS, "Add up how often each id occurs; return how many ids were in range."},
    {"group_rows", group, METH_VARARGS, "Copy rows to their groups; return how many ids were in range."},
    {"number_keys", number, METH_VARARGS, "Number keys by first appearance; return how many are distinct."},
    {NULL, NULL, 0, NULL},
};
