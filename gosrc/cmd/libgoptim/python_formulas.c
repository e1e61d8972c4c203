//go:build python

#include "python_tensor.h"

#include <stdlib.h>

#include "python_formulas.h"

PyObject *clip_factor_of(PyObject *Py_UNUSED(module), PyObject *args) {
    double norm, max_norm;
    if (!PyArg_ParseTuple(args, "dd", &norm, &max_norm)) return NULL;
    return PyFloat_FromDouble(clip_factor(norm, max_norm));
}

PyObject *view_within_storage(PyObject *Py_UNUSED(module), PyObject *args) {
    long long bytes, element_size, offset;
    PyObject *shape, *strides;
    if (!PyArg_ParseTuple(args, "LLLO!O!", &bytes, &element_size, &offset, &PyTuple_Type, &shape, &PyTuple_Type, &strides))
        return NULL;
    Py_ssize_t rank = PyTuple_Size(shape);
    int64_t *numbers = calloc(2 * rank + 1, sizeof *numbers);
    if (!numbers) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < 2 * rank && !PyErr_Occurred(); i++) {
        PyObject *item = PyTuple_GetItem(i < rank ? shape : strides, i % rank);
        if (item) numbers[i] = PyLong_AsLongLong(item);
    }
    int within = within_storage(bytes, element_size, offset, rank, numbers, numbers + rank);
    free(numbers);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(within);
}
