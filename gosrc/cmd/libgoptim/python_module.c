//go:build python

/* goptim._native: a thin layer over the C ABI. The GIL is released while the library works. */
#include "python_call.h"

#include <stdlib.h>
#ifndef _WIN32
#include <sys/resource.h>
#endif

#include "_cgo_export.h"
#include "python_signals.h"
#include "python_clip.h"
#include "python_lbfgs.h"
#include "python_formulas.h"
#include "python_mask.h"

/* Makes the exception for (status, index, address, message). */
static PyObject *refusal;

/* omp_get_thread_num, of the runtime that has torch's team. */
static thread_number_function thread_number;

int begin(reading *r, Py_ssize_t capacity) {
    r->tensors = malloc((capacity + 1) * sizeof *r->tensors);
    r->sources = malloc((capacity + 1) * sizeof *r->sources);
    r->count = 0;
    r->error.index = -1;
    r->error.address = 0;
    r->error.message[0] = 0;
    if (r->tensors && r->sources) return GOPTIM_OK;
    PyErr_NoMemory();
    return PYTHON_ERROR;
}

const goptim_tensor *add(reading *r, PyObject *object, Py_ssize_t index) {
    source *queued = &r->sources[r->count];
    Py_INCREF(object);
    queued->object = object;
    queued->index = index;
    queued->allocated = NULL;
    return &r->tensors[r->count++];
}

int read_all(reading *r) { return read_tensors(r->sources, r->tensors, r->count, &r->error.index); }

int finish(reading *r, int status) {
    enum { AHEAD = 24 };
    for (Py_ssize_t i = 0; i < r->count; i++) {
        if (i + AHEAD < r->count) __builtin_prefetch(r->sources[i + AHEAD].object);
        if (r->sources[i].allocated) free(r->sources[i].allocated);
        Py_DECREF(r->sources[i].object);
    }
    free(r->tensors);
    free(r->sources);
    if (status != GOPTIM_OK && status != PYTHON_ERROR) {
        PyObject *error = PyObject_CallFunction(refusal, "iLKy", status, (long long)r->error.index,
                                                (unsigned long long)r->error.address, r->error.message);
        if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_XDECREF(error);
    }
    return status == GOPTIM_OK;
}

int read_threads(PyObject *pair, void *result) {
    goptim_threads *threads = result;
    unsigned long long parallel;
    if (!PyArg_ParseTuple(pair, "Ki", &parallel, &threads->count)) return 0;
    threads->parallel = (goptim_parallel)(uintptr_t)parallel;
    threads->thread_number = thread_number;
    return 1;
}

int read_tuple(reading *r, PyObject *tensors) {
    if (begin(r, PyTuple_Size(tensors)) != GOPTIM_OK) return PYTHON_ERROR;
    while (r->count < PyTuple_Size(tensors)) add(r, PyTuple_GetItem(tensors, r->count), r->count);
    return read_all(r);
}

/* sum_squares(tuple of tensors, threads) -> float */
static PyObject *sum_squares(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensors;
    goptim_threads threads;
    if (!PyArg_ParseTuple(args, "O!O&", &PyTuple_Type, &tensors, read_threads, &threads)) return NULL;
    reading r;
    double sum = 0;
    int status = read_tuple(&r, tensors);
    if (status == GOPTIM_OK) {
        keep_handlers_off_go_stacks();
        Py_BEGIN_ALLOW_THREADS
        status = goptim_sum_squares(r.tensors, r.count, &sum, &threads, &r.error);
        Py_END_ALLOW_THREADS
    }
    return finish(&r, status) ? PyFloat_FromDouble(sum) : NULL;
}

/* zero(tuple of tensors, threads) */
static PyObject *zero(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *tensors;
    goptim_threads threads;
    if (!PyArg_ParseTuple(args, "O!O&", &PyTuple_Type, &tensors, read_threads, &threads)) return NULL;
    reading r;
    int status = read_tuple(&r, tensors);
    if (status == GOPTIM_OK) {
        keep_handlers_off_go_stacks();
        Py_BEGIN_ALLOW_THREADS
        status = goptim_private_zero(r.tensors, r.count, &threads, &r.error);
        Py_END_ALLOW_THREADS
    }
    return finish(&r, status) ? Py_NewRef(Py_None) : NULL;
}

/* fill(out, distribution, seed, loc, scale, rate, alpha, beta, threads) */
static PyObject *fill(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *out;
    goptim_draw draw;
    unsigned long long seed;
    goptim_threads threads;
    if (!PyArg_ParseTuple(args, "OiKdddddO&", &out, &draw.distribution, &seed, &draw.loc, &draw.scale, &draw.rate,
                          &draw.alpha, &draw.beta, read_threads, &threads))
        return NULL;
    draw.seed = seed;
    reading r;
    int status = begin(&r, 1);
    if (status == GOPTIM_OK) {
        add(&r, out, 0);
        status = read_all(&r);
    }
    if (status == GOPTIM_OK) {
        keep_handlers_off_go_stacks();
        Py_BEGIN_ALLOW_THREADS
        status = goptim_fill(r.tensors, &draw, &threads, &r.error);
        Py_END_ALLOW_THREADS
    }
    return finish(&r, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *text_from(int32_t (*get)(char *, goptim_error *)) {
    char text[128];
    reading r = {0};
    return finish(&r, get(text, &r.error)) ? PyUnicode_FromString(text) : NULL;
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) { return text_from(goptim_isa); }

static PyObject *isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) { return text_from(goptim_isas); }

static PyObject *bind_refusal(PyObject *Py_UNUSED(module), PyObject *factory) {
    refusal = Py_NewRef(factory);
    return Py_NewRef(Py_None);
}

static PyObject *bind_thread_number(PyObject *Py_UNUSED(module), PyObject *address) {
    thread_number = (thread_number_function)(uintptr_t)PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Whether a limit could keep Go from mapping memory. Asked through ctypes, this would cost a tenth of a small step. */
static PyObject *is_limited(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
#ifdef _WIN32
    return PyBool_FromLong(0);
#else
    struct rlimit space, data;
    int failed = getrlimit(RLIMIT_AS, &space) || getrlimit(RLIMIT_DATA, &data);
    return PyBool_FromLong(failed || space.rlim_cur != RLIM_INFINITY || data.rlim_cur != RLIM_INFINITY);
#endif
}

static int initialise(PyObject *module) { return PyModule_AddIntConstant(module, "ABI_VERSION", goptim_abi_version()); }

static PyMethodDef methods[] = {
    {"bind_refusal", bind_refusal, METH_O, NULL},
    {"bind_thread_number", bind_thread_number, METH_O, NULL},
    {"bind_torch", bind_torch, METH_VARARGS, NULL},
    {"collect", collect_rows, METH_VARARGS, NULL},
    {"sort", sort_rows, METH_VARARGS, NULL},
    {"are_plain", are_plain, METH_O, NULL},
    {"apply", apply_rows, METH_VARARGS, NULL},
    {"sum_squares", sum_squares, METH_VARARGS, NULL},
    {"zero", zero, METH_VARARGS, NULL},
    {"fill", fill, METH_VARARGS, NULL},
    {"is_limited", is_limited, METH_NOARGS, NULL},
    {"two_loops", two_loops, METH_VARARGS, NULL},
    {"idle_mutex", idle_mutex, METH_NOARGS, NULL},
    {"draw_mask", draw_mask, METH_VARARGS, NULL},
    {"isa", isa, METH_NOARGS, NULL},
    {"isas", isas, METH_NOARGS, NULL},
    {"clip_factor", clip_factor_of, METH_VARARGS, NULL},
    {"within_storage", view_within_storage, METH_VARARGS, NULL},
    {"clip_small", clip_small, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)initialise}, {0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "goptim._native", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
