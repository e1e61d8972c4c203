//go:build python

#include "python_call.h"

#include "_cgo_export.h"
#include "python_lbfgs.h"
#include "python_signals.h"

PyObject *two_loops(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensors;
    double scale;
    goptim_threads threads;
    if (!PyArg_ParseTuple(args, "O!dO&", &PyTuple_Type, &tensors, &scale, read_threads, &threads)) return NULL;
    Py_ssize_t history = PyTuple_Size(tensors) - 2;
    if (history < 0 || history % 3) return PyErr_Format(PyExc_ValueError, "the history's lists differ in length");
    reading r;
    int status = read_tuple(&r, tensors);
    if (status == GOPTIM_OK) {
        keep_handlers_off_go_stacks();
        Py_BEGIN_ALLOW_THREADS
        status = goptim_private_two_loops(r.tensors, history / 3, scale, &threads, &r.error);
        Py_END_ALLOW_THREADS
    }
    int refused = status == NEEDS_PYTHON || status == GOPTIM_BAD_TENSOR;
    if (!finish(&r, refused ? GOPTIM_OK : status)) return NULL;
    if (status == NEEDS_PYTHON) return PyUnicode_FromString("the gradient or the history is not a plain CPU tensor");
    return PyUnicode_FromString(refused ? r.error.message : "");
}
