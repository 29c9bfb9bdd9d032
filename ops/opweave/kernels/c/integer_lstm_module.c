/* The steps of a quantised LSTM that has no layer normalisation. integer_lstm.py has the twin, and the tables' forms. */
#include "module.h"

#include "kernels.h"

enum { FED, WEIGHTS, RECURRENT, PEEPHOLES, PROJECTION_WEIGHTS, PROJECTION, TABLES, SETTINGS, HIDDEN, CELL, OUT, ARRAYS };
enum { FORGET_GATE, CELL_GATE, OUTPUT_GATE, INPUT_GATE };
enum { TABLE_SIZE = 1 << 16 };

typedef struct {
    int32_t cell_whole_bits, cell_clip, hidden_fraction, hidden_exponent, hidden_zero, output_zero, projection_clip;
} Settings;

typedef struct {
    const double *weights, *projection_weights;
    const int32_t *recurrent, *peepholes, *projection;
    const int16_t *logistic, *tanh, *cell_tanh;
    Settings settings;
    Py_ssize_t units, outputs, width;
    int projects;
} Layer;

static inline int64_t clamped(int64_t x, int64_t low, int64_t high) { return x < low ? low : x > high ? high : x; }

static inline int64_t clipped(int64_t x, int64_t limit) { return limit > 0 ? clamped(x, -limit, limit) : x; }

static inline int64_t shifted(int64_t x, int64_t places) {
    return places > 0 ? (x + ((int64_t)1 << (places - 1)) - (x < 0)) >> places : x;
}

/* The clamps change nothing in a sound layer, and keep the arithmetic defined in any other. */
static inline int64_t scaled(int64_t x, int32_t fraction, int32_t exponent) {
    x = clamped(clamped(x, INT32_MIN, INT32_MAX) * ((int64_t)1 << clamped(exponent, 0, 30)), INT32_MIN, INT32_MAX);
    return shifted((x * fraction + (1 << 30)) >> 31, clamped(-(int64_t)exponent, 0, 31));
}

VECTOR_CLONES static void multiply(const int8_t *x, Py_ssize_t count, const double *weights, Py_ssize_t width,
                                   double *restrict sums) {
    for (Py_ssize_t j = 0; j < width; j++) sums[j] = 0;
    for (Py_ssize_t i = 0; i < count; i++)
        for (Py_ssize_t j = 0; j < width; j++) sums[j] += x[i] * weights[i * width + j];
}

/* `terms` is [3][width]: a bias, and the two parts of a multiplier. */
static inline int64_t dense(const double *sums, const int32_t *terms, Py_ssize_t width, Py_ssize_t at) {
    int64_t sum = sums[at] > INT32_MIN && sums[at] < INT32_MAX ? (int64_t)sums[at] : 0;
    return scaled(sum + terms[at], terms[width + at], terms[2 * width + at]);
}

/* A gate's sum, as an index into a table. */
static inline uint16_t gate(const Layer *layer, const int16_t *fed, const double *sums, Py_ssize_t at, int64_t cell) {
    const int32_t *looks = layer->peepholes + at;
    int64_t total = clamped(fed[at] + dense(sums, layer->recurrent, layer->width, at), INT16_MIN, INT16_MAX);
    if (*looks) total += scaled(cell * *looks, looks[layer->width], looks[2 * layer->width]);
    return (uint16_t)clamped(total, INT16_MIN, INT16_MAX);
}

static void step(const Layer *layer, const int16_t *fed, int8_t *hidden, int16_t *cells, double *sums, int8_t *inner) {
    const Settings settings = layer->settings;
    const Py_ssize_t units = layer->units;
    multiply(hidden, layer->outputs, layer->weights, layer->width, sums);
    for (Py_ssize_t i = 0; i < units; i++) {
        int64_t cell = cells[i], forget = layer->logistic[gate(layer, fed, sums, FORGET_GATE * units + i, cell)];
        int64_t new = layer->tanh[gate(layer, fed, sums, CELL_GATE * units + i, cell)], into = INT16_MAX - forget;
        if (layer->width > INPUT_GATE * units) into = layer->logistic[gate(layer, fed, sums, INPUT_GATE * units + i, cell)];
        cell = shifted(forget * cell, 15) + shifted(into * new, 15 + clamped(settings.cell_whole_bits, 0, 15));
        cells[i] = (int16_t)(cell = clipped(clamped(cell, INT16_MIN, INT16_MAX), settings.cell_clip));
        int64_t shown = layer->logistic[gate(layer, fed, sums, OUTPUT_GATE * units + i, cell)];
        shown = scaled(shown * layer->cell_tanh[(uint16_t)cell], settings.hidden_fraction, settings.hidden_exponent);
        (layer->projects ? inner : hidden)[i] = (int8_t)clamped(shown + settings.hidden_zero, INT8_MIN, INT8_MAX);
    }
    if (!layer->projects) return;
    multiply(inner, units, layer->projection_weights, layer->outputs, sums);
    for (Py_ssize_t i = 0; i < layer->outputs; i++) {
        int64_t projected = dense(sums, layer->projection, layer->outputs, i) + settings.output_zero;
        hidden[i] = (int8_t)clipped(clamped(projected, INT8_MIN, INT8_MAX), settings.projection_clip);
    }
}

static int is_matrix(const Py_buffer *view, Py_ssize_t rows, Py_ssize_t columns) {
    return view->shape[0] == rows && view->shape[1] == columns;
}

static PyObject *lstm_steps(PyObject *Py_UNUSED(module), PyObject *args) {
    static const char *const formats[ARRAYS] = {"h", "d", "i", "i", "d", "i", "h", "i", "b", "h", "b"};
    Py_buffer views[ARRAYS] = {{0}};
    PyObject *result = NULL;
    double *sums = NULL;
    for (int i = 0; i < ARRAYS; i++) {
        PyObject *array = PyTuple_GetItem(args, i);
        int rank = i == FED || i == OUT ? 3 : i == SETTINGS ? 1 : 2;
        if (!array || !borrow(array, views + i, "each array", rank, formats[i], i >= HIDDEN ? PyBUF_WRITABLE : 0))
            goto release;
    }
    const Py_ssize_t rows = views[FED].shape[0], steps = views[FED].shape[1], width = views[FED].shape[2];
    const Py_ssize_t units = views[CELL].shape[1], outputs = views[HIDDEN].shape[1];
    const int projects = views[PROJECTION_WEIGHTS].shape[0] > 0;
    if (!(width == 3 * units || width == 4 * units) || !(projects || outputs == units) ||
        !is_matrix(views + WEIGHTS, outputs, width) || !is_matrix(views + RECURRENT, 3, width) ||
        !is_matrix(views + PEEPHOLES, 3, width) || !is_matrix(views + PROJECTION_WEIGHTS, projects * units, outputs) ||
        !is_matrix(views + PROJECTION, 3, outputs) || !is_matrix(views + TABLES, 3, TABLE_SIZE) ||
        views[SETTINGS].len != sizeof(Settings) || views[HIDDEN].shape[0] != rows || views[CELL].shape[0] != rows ||
        !is_matrix(views + OUT, rows, steps) || views[OUT].shape[2] != outputs) {
        PyErr_SetString(PyExc_ValueError, "the shapes of its weights, state and input do not fit each other");
        goto release;
    }
    /* After the sums lies the output before its projection. */
    if (!(sums = PyMem_Calloc((size_t)(width + outputs + units + 1), sizeof *sums))) {
        PyErr_NoMemory();
        goto release;
    }
    const int16_t *tables = views[TABLES].buf;
    const Layer layer = {
        views[WEIGHTS].buf, views[PROJECTION_WEIGHTS].buf, views[RECURRENT].buf, views[PEEPHOLES].buf,
        views[PROJECTION].buf, tables, tables + TABLE_SIZE, tables + 2 * TABLE_SIZE,
        *(const Settings *)views[SETTINGS].buf, units, outputs, width, projects,
    };
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < rows; row++) {
        int8_t *hidden = (int8_t *)views[HIDDEN].buf + row * outputs;
        for (Py_ssize_t at = row * steps; at < (row + 1) * steps; at++) {
            step(&layer, (const int16_t *)views[FED].buf + at * width, hidden, (int16_t *)views[CELL].buf + row * units,
                 sums, (int8_t *)(sums + width + outputs));
            for (Py_ssize_t i = 0; i < outputs; i++) ((int8_t *)views[OUT].buf)[at * outputs + i] = hidden[i];
        }
    }
    Py_END_ALLOW_THREADS
    result = Py_NewRef(Py_None);

release:
    PyMem_Free(sums);
    for (int i = 0; i < ARRAYS; i++) PyBuffer_Release(views + i);
    return result;
}

PyMethodDef integer_lstm_methods[] = {
    {"lstm_steps", lstm_steps, METH_VARARGS, "Fill the outputs, and advance the state in place."},
    {NULL, NULL, 0, NULL},
};
