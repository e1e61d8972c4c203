//go:build python

/* Sorts the parameters of a GPU into batches for torch's own operators. In Python, these checks would take
 * longer than torch's fused step. No element is read. */
#include "python_call.h"

enum { DTYPE_BITS = 2, DEVICE_BITS = 8 };

/* Whether the elements fill a range of memory, once each, in some order of the dimensions. */
static int is_dense(const outline *tensor) {
    int64_t filled = 1;
    for (int64_t round = 0; round < tensor->rank; round++)
        for (int64_t i = 0; i < tensor->rank; i++)
            if (tensor->sizes[i] > 1 && tensor->strides[i] == filled) filled *= tensor->sizes[i];
    return tensor->count == 0 || filled == tensor->count;
}

static int is_beside(const outline *tensor, const outline *weight) {
    return tensor->device_type == weight->device_type && tensor->device_index == weight->device_index;
}

/* Adds the dtype to the kind, if the object holds floats in the layout of the dense weight. */
static int add_alike(PyObject *object, const outline *weight, long long *kind) {
    outline tensor;
    if (!object || !outline_of(object, &tensor) || tensor.dtype > GOPTIM_FLOAT64 || !is_beside(&tensor, weight) ||
        tensor.rank != weight->rank || tensor.count > tensor.room)
        return 0;
    for (int64_t i = 0; i < tensor.rank; i++)
        if (tensor.sizes[i] != weight->sizes[i] || tensor.strides[i] != weight->strides[i]) return 0;
    *kind = *kind << DTYPE_BITS | tensor.dtype;
    return 1;
}

static int is_scalar(PyObject *object, const outline *weight, int beside) {
    outline tensor;
    return object && outline_of(object, &tensor) && tensor.dtype != GOPTIM_FLOAT16 && tensor.dtype != GOPTIM_BFLOAT16 &&
           (beside ? is_beside(&tensor, weight) : tensor.on_cpu);
}

/* A number that rows share if they have the same device and dtypes, or 0 for a row that needs preparing. */
static long long kind_of(PyObject *row, PyObject *slots, PyObject *scalars, int beside) {
    if (!is_row(row)) return 0;
    PyObject *param = PyTuple_GetItem(row, WEIGHT), *state = PyTuple_GetItem(row, STATE);
    Py_ssize_t slot_count = PyTuple_Size(slots), scalar_count = PyTuple_Size(scalars);
    if ((PyDict_Check(state) ? PyDict_Size(state) : 0) != slot_count + scalar_count) return 0;

    outline weight;
    if (!outline_of(param, &weight) || !is_dense(&weight)) return 0;
    long long kind = (weight.device_type + 1) << DEVICE_BITS | (weight.device_index + 1);
    if (!add_alike(param, &weight, &kind) || !add_alike(PyTuple_GetItem(row, GRAD), &weight, &kind)) return 0;
    for (Py_ssize_t i = 0; i < slot_count; i++)
        if (!add_alike(PyDict_GetItem(state, PyTuple_GetItem(slots, i)), &weight, &kind)) return 0;
    for (Py_ssize_t i = 0; i < scalar_count; i++)
        if (!is_scalar(PyDict_GetItem(state, PyTuple_GetItem(scalars, i)), &weight, beside)) return 0;
    return kind;
}

/* kinds(rows, slot keys, scalar keys, whether the scalars are on the weight's device) -> list of int */
PyObject *kinds_of_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows, *slots, *scalars;
    int beside;
    if (!PyArg_ParseTuple(args, "O!O!O!p", &PyList_Type, &rows, &PyTuple_Type, &slots, &PyTuple_Type, &scalars, &beside))
        return NULL;
    PyObject *kinds = PyList_New(PyList_Size(rows));
    for (Py_ssize_t i = 0; kinds && i < PyList_Size(kinds); i++) {
        PyObject *row = PyList_GetItem(rows, i);
        PyObject *kind = row ? PyLong_FromLongLong(kind_of(row, slots, scalars, beside)) : NULL;
        if (!kind || PyList_SetItem(kinds, i, kind)) Py_CLEAR(kinds);
    }
    return kinds;
}
