//go:build python

/* Turns the rows and sections of library.py into a goptim_call. */
#include "python_call.h"

#include <math.h>
#include <stddef.h>
#include <stdlib.h>

#include "_cgo_export.h"
#include "python_signals.h"
#include "shared_gen.h"

enum {
    MAX_VALUES = 32,
    STATE_FIELDS = 2 + 2 * GOPTIM_MAX_SLOTS + GOPTIM_MAX_SCALARS, /* goptim_update's pointers from `compensation` on */
};

_Static_assert(offsetof(goptim_update, step) - offsetof(goptim_update, compensation) == STATE_FIELDS * sizeof(void *),
               "rules.py numbers these pointers");

static int fail(const char *message) {
    PyErr_SetString(PyExc_SystemError, message);
    return PYTHON_ERROR;
}

/* A library.Section. */
typedef struct section {
    goptim_settings settings;
    double values[MAX_VALUES];
    PyObject *keys[STATE_FIELDS];
    long places[STATE_FIELDS];
    Py_ssize_t field_count, row_count;
    PyObject *rows;
    long long count;
} section;

/* Hyperparameters are a list. A program is bytes, which the library reads in place. */
static int read_values(PyObject *values, section *s) {
    if (PyBytes_Check(values)) {
        s->settings.values = (const double *)(const void *)PyBytes_AsString(values);
        s->settings.value_count = (int32_t)(PyBytes_Size(values) / (Py_ssize_t)sizeof(double));
        return GOPTIM_OK;
    }
    if (!PyList_Check(values) || PyList_Size(values) > MAX_VALUES) return fail("a rule's values must be a short list");
    s->settings.values = s->values;
    s->settings.value_count = (int32_t)PyList_Size(values);
    for (int i = 0; i < s->settings.value_count; i++) {
        PyObject *value = PyList_GetItem(values, i);
        s->values[i] = PyNumber_Check(value) ? PyFloat_AsDouble(value) : NAN; /* which no range allows */
        if (s->values[i] == -1 && PyErr_Occurred()) return PYTHON_ERROR;
    }
    return GOPTIM_OK;
}

static int read_section(PyObject *tuple, section *s) {
    PyObject *values, *fields;
    if (!PyArg_ParseTuple(tuple, "iiOO!O!L", &s->settings.rule, &s->settings.rounding, &values,
                          &PyTuple_Type, &fields, &PyList_Type, &s->rows, &s->count))
        return PYTHON_ERROR;
    s->settings.size = sizeof s->settings;
    s->field_count = PyTuple_Size(fields);
    s->row_count = PyList_Size(s->rows);
    if (s->field_count > STATE_FIELDS) return fail("a rule is too large");
    if (read_values(values, s)) return PYTHON_ERROR;
    for (Py_ssize_t i = 0; i < s->field_count; i++) {
        PyObject *field = PyTuple_GetItem(fields, i);
        s->keys[i] = PyTuple_GetItem(field, 0);
        s->places[i] = PyLong_AsLong(PyTuple_GetItem(field, 1));
        if (!s->keys[i] || s->places[i] < 0 || s->places[i] >= STATE_FIELDS) return fail("a field has no place");
    }
    return GOPTIM_OK;
}

static int read_row(reading *r, PyObject *row, Py_ssize_t index, const section *s, goptim_update *u, PyObject *weights) {
    if (!row || !is_row(row)) return fail("a row must be a library.Row");
    PyObject *weight = PyTuple_GetItem(row, WEIGHT), *state = PyTuple_GetItem(row, STATE);
    /* Every position is 0: replicas that list their parameters in another order must draw the same noise. */
    *u = (goptim_update){.size = sizeof *u, .settings = &s->settings, .step = s->count};
    u->weight = add(r, weight, index);
    u->grad = add(r, PyTuple_GetItem(row, GRAD), index);
    u->first = PyLong_AsLongLong(PyTuple_GetItem(row, FIRST));
    u->flags = (uint32_t)PyLong_AsLong(PyTuple_GetItem(row, FLAGS));
    if (PyTuple_GetItem(row, INDICES) != Py_None) u->indices = add(r, PyTuple_GetItem(row, INDICES), index);
    const goptim_tensor **fields = (const goptim_tensor **)((char *)u + offsetof(goptim_update, compensation));
    Py_ssize_t left = state == Py_None ? 0 : PyDict_Size(state);
    for (Py_ssize_t i = 0; i < s->field_count && left > 0; i++) {
        PyObject *tensor = PyDict_GetItemWithError(state, s->keys[i]);
        if (!tensor) continue;
        left--;
        fields[s->places[i]] = add(r, tensor, index);
    }
    if (PyErr_Occurred()) return PYTHON_ERROR;
    return PyTuple_CheckExact(weight) || !PyList_Append(weights, weight) ? GOPTIM_OK : PYTHON_ERROR;
}

static int read_rows(reading *r, const section *sections, Py_ssize_t count, goptim_update *updates, PyObject *weights) {
    Py_ssize_t index = 0;
    for (const section *s = sections; s < sections + count; s++)
        for (Py_ssize_t i = 0; i < s->row_count; i++, index++)
            if (read_row(r, PyList_GetItem(s->rows, i), index, s, &updates[index], weights)) return PYTHON_ERROR;
    return read_tensors_with_metal(r->sources, r->tensors, r->count, &r->error.index);
}

static int called(PyObject *result) {
    Py_XDECREF(result);
    return result ? GOPTIM_OK : PYTHON_ERROR;
}

/* Makes each library.Commit. */
static int commit(PyObject *commits) {
    int status = GOPTIM_OK;
    for (Py_ssize_t i = 0; status == GOPTIM_OK && i < PySequence_Size(commits); i++) {
        PyObject *change = PySequence_GetItem(commits, i), *target, *items;
        int replaces;
        if (!change || !PyArg_ParseTuple(change, "OOp", &target, &items, &replaces) ||
            (replaces && called(PyObject_CallMethod(target, "clear", NULL))) ||
            (PyDict_CheckExact(target) ? PyDict_Update(target, items) : called(PyObject_CallMethod(target, "update", "(O)", items))))
            status = PYTHON_ERROR;
        Py_XDECREF(change);
    }
    return status;
}

/* The kernels have just swept these out of the cache. */
static void prefetch_versions(PyObject *weights) {
    enum { BLOCK = 32 };
    PyObject *block[BLOCK];
    for (Py_ssize_t start = 0, size = PyList_Size(weights); size > BLOCK && start < size; start += BLOCK) {
        Py_ssize_t count = 0;
        for (; count < BLOCK && start + count < size; count++) block[count] = PyList_GetItem(weights, start + count);
        prefetch_bookkeeping(block, count);
    }
}

static int has_float64_grad(const goptim_call *call) {
    for (int64_t i = 0; i < call->count; i++)
        if (call->updates[i].grad->dtype == GOPTIM_FLOAT64) return 1;
    return 0;
}

/* Whether the call is dense, on the CPU, and too small for the library to wake other threads. */
static int is_brief(const goptim_call *call) {
    double elements = 0;
    for (int64_t i = 0; i < call->count; i++) {
        const goptim_tensor *weight = call->updates[i].weight;
        double count = 1;
        for (int d = 0; d < weight->rank; d++) count *= weight->shape[d];
        elements += count;
        if (elements >= PARALLEL_FROM || weight->device != GOPTIM_CPU || call->updates[i].indices) return 0;
    }
    return 1;
}

/* apply(sections, (grad_scale, seed, max_norm, check_only), threads, commits, written, on_written)
 * -> (status, index, message) if it wrote nothing, and otherwise (norm, wide) or None.
 * It commits and calls on_written itself, so that no signal handler can run in between. */
PyObject *apply_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *listed, *commits, *written, *on_written;
    goptim_call call = {.size = sizeof call};
    unsigned long long seed;
    goptim_threads threads;
    int check_only;
    if (!PyArg_ParseTuple(args, "O!(dKdp)O&OOO", &PyList_Type, &listed, &call.grad_scale, &seed, &call.max_norm,
                          &check_only, read_threads, &threads, &commits, &written, &on_written))
        return NULL;
    call.seed = seed;
    call.flags = check_only ? GOPTIM_CHECK_ONLY : 0;

    Py_ssize_t section_count = PyList_Size(listed), capacity = 0;
    section *sections = malloc((section_count + 1) * sizeof *sections);
    if (!sections) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < section_count; i++) {
        if (read_section(PyList_GetItem(listed, i), &sections[i])) {
            free(sections);
            return NULL;
        }
        call.count += sections[i].row_count;
        capacity += sections[i].row_count * (3 + sections[i].field_count);
    }

    reading r;
    int status = begin(&r, capacity), wide = 0;
    goptim_update *updates = malloc((call.count + 1) * sizeof *updates);
    PyObject *weights = status == GOPTIM_OK ? PySequence_List(written) : NULL;
    call.updates = updates;
    if (!updates) PyErr_NoMemory();
    status = updates && weights ? read_rows(&r, sections, section_count, updates, weights) : PYTHON_ERROR;
    if (status == GOPTIM_OK) {
        wide = call.max_norm > 0 && has_float64_grad(&call);
        signal_guard guard;
        begin_guard(&guard, is_brief(&call));
        Py_BEGIN_ALLOW_THREADS
        status = goptim_apply(&call, &threads, &r.error);
        end_guard(&guard);
        Py_END_ALLOW_THREADS
    }
    if ((status == GOPTIM_OK || status == GOPTIM_FAILED || status == GOPTIM_FAULT) && !check_only && !call.skipped) {
        prefetch_versions(weights);
        if (status == GOPTIM_OK) status = commit(commits);
        if (status != PYTHON_ERROR && called(PyObject_CallFunctionObjArgs(on_written, weights, NULL))) status = PYTHON_ERROR;
    }
    Py_XDECREF(weights);
    free(updates);
    free(sections);
    int refused = status == GOPTIM_BAD_TENSOR || status == GOPTIM_BAD_VALUE || status == NEEDS_PYTHON;
    if (!finish(&r, refused ? GOPTIM_OK : status)) return NULL;
    if (refused) return Py_BuildValue("(iLy)", status, (long long)r.error.index, r.error.message);
    return call.max_norm > 0 ? Py_BuildValue("(dN)", call.norm, PyBool_FromLong(wide)) : Py_NewRef(Py_None);
}
