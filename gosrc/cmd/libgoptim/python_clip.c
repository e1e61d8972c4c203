//go:build python

/* clip_grad_norm_ for a small network, where entering Go and torch's dispatcher takes far longer than the
 * arithmetic. It takes contiguous float32 gradients with a finite norm, and leaves all else to Python. */
#include "python_tensor.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "python_clip.h"
#include "python_formulas.h"

enum { MOST_TENSORS = 64, MOST_ELEMENTS = 1 << 17, LANES = 8 };

typedef struct span {
    float *values;
    int64_t count;
} span;

/* Returns whether the tensor is such a gradient, and lies within its storage. */
static int as_span(const goptim_tensor *tensor, span *result) {
    int64_t count = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != count) return 0;
        if (tensor->shape[axis] > MOST_ELEMENTS || (count *= tensor->shape[axis]) > MOST_ELEMENTS) return 0;
    }
    if (tensor->dtype != GOPTIM_FLOAT32 || !tensor->storage || (uintptr_t)tensor->storage % sizeof(float) ||
        !within_storage(tensor->storage_bytes, sizeof(float), tensor->offset, tensor->rank, tensor->shape, tensor->strides))
        return 0;
    *result = (span){.values = (float *)tensor->storage + tensor->offset, .count = count};
    return 1;
}

static int read_spans(PyObject *grads, span *spans) {
    source sources[MOST_TENSORS];
    goptim_tensor tensors[MOST_TENSORS];
    Py_ssize_t count = PyList_Size(grads);
    int64_t at_fault, elements = 0;
    for (Py_ssize_t i = 0; i < count; i++) sources[i] = (source){.object = PyList_GetItem(grads, i)};
    int taken = read_tensors(sources, tensors, count, &at_fault) == GOPTIM_OK;
    for (Py_ssize_t i = 0; i < count; i++) {
        taken = taken && as_span(&tensors[i], &spans[i]) && (elements += spans[i].count) <= MOST_ELEMENTS;
        free(sources[i].allocated);
    }
    return taken;
}

/* The inner loops have a fixed length, so that the compiler vectorises them. */
static double sum_of_squares(span of) {
    double lanes[LANES] = {0}, sum = 0;
    int64_t i = 0;
    for (; i + LANES <= of.count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) lanes[lane] += (double)of.values[i + lane] * of.values[i + lane];
    for (; i < of.count; i++) sum += (double)of.values[i] * of.values[i];
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

static void scale(span of, float factor) {
    int64_t i = 0;
    for (; i + LANES <= of.count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) of.values[i + lane] *= factor;
    for (; i < of.count; i++) of.values[i] *= factor;
}

PyObject *clip_small(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *grads, *on_written;
    double max_norm;
    if (!PyArg_ParseTuple(args, "O!dO", &PyList_Type, &grads, &max_norm, &on_written)) return NULL;
    span spans[MOST_TENSORS];
    Py_ssize_t count = PyList_Size(grads);
    if (count == 0 || count > MOST_TENSORS || !read_spans(grads, spans))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    double squares = 0;
    for (Py_ssize_t i = 0; i < count; i++) squares += sum_of_squares(spans[i]);
    if (!(squares < FLT_MAX)) return Py_NewRef(Py_None);

    float norm = (float)sqrt(squares);
    float factor = clip_factor_as_torch(norm, (float)max_norm);
    if (!(factor >= 1)) {
        for (Py_ssize_t i = 0; i < count; i++) scale(spans[i], factor);
        PyObject *result = PyObject_CallFunctionObjArgs(on_written, grads, NULL);
        if (!result) return NULL;
        Py_DECREF(result);
    }
    return PyFloat_FromDouble(norm);
}
