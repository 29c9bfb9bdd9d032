#include "module.h"

#include "kernels.h"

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

PyMethodDef detection_methods[] = {
    {"non_max_suppression", non_max_suppression, METH_VARARGS, "Fill `picked` with box indices; return their count."},
    {NULL, NULL, 0, NULL},
};
