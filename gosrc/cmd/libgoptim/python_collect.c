//go:build python

/* Lists a step's rows, and finds those that Python must prepare. After a forward and a backward pass none of
 * their objects is in the cache, so both work on blocks of rows whose memory they request first. */
#include "python_call.h"

enum { BLOCK = 16, MAX_EXPECTED = 2 * GOPTIM_MAX_SLOTS };

/* A tensor's hash runs Python code. State is usually in the parameters' order, so the next entry is tried first. */
static PyObject *state_of(PyObject *param, PyObject *states, Py_ssize_t *cursor) {
    PyObject *key, *state;
    Py_ssize_t next = *cursor;
    if (!PyDict_Next(states, &next, &key, &state) || key != param)
        return PyObject_CallMethod(states, "get", "(O)", param);
    *cursor = next;
    __builtin_prefetch(state);
    return Py_NewRef(state);
}

static int append_row(PyObject *rows, Py_ssize_t position, PyObject *param, PyObject *grad, PyObject *state) {
    PyObject *number = PyLong_FromSsize_t(position);
    PyObject *row = number ? PyTuple_Pack(4, number, param, grad, state) : NULL;
    int failed = !row || PyList_Append(rows, row);
    Py_XDECREF(number);
    Py_XDECREF(row);
    return failed;
}

/* collect(list of parameters, dict of states, first position) -> list of rows */
PyObject *collect_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyObject *grad_name;
    PyObject *params, *states, *block[BLOCK];
    Py_ssize_t first, cursor = 0;
    if (!PyArg_ParseTuple(args, "O!O!n", &PyList_Type, &params, &PyDict_Type, &states, &first)) return NULL;
    if (!grad_name && !(grad_name = PyUnicode_InternFromString("grad"))) return NULL;
    PyObject *rows = PyList_New(0);
    for (Py_ssize_t i = 0; rows && i < PyList_Size(params); i++) {
        if (i % BLOCK == 0) {
            Py_ssize_t count = 0;
            for (; count < BLOCK && i + count < PyList_Size(params); count++) block[count] = PyList_GetItem(params, i + count);
            prefetch_bookkeeping(block, count);
        }
        PyObject *param = Py_NewRef(PyList_GetItem(params, i));
        PyObject *grad = PyObject_GetAttr(param, grad_name), *state = NULL;
        if (grad != Py_None) {
            state = grad ? state_of(param, states, &cursor) : NULL;
            if (!state || append_row(rows, first + i, param, grad, state)) Py_CLEAR(rows);
        }
        Py_XDECREF(state);
        Py_XDECREF(grad);
        Py_DECREF(param);
    }
    return rows;
}

/* A library.Expected. */
typedef struct expected {
    PyObject *key;
    int dtypes, small_dtypes;
    long long small_below, value;
} expected;

static int holds(PyObject *state, PyObject *weight, const expected *e) {
    int dtypes = e->small_below && plain_count(weight) < e->small_below ? e->small_dtypes : e->dtypes;
    if (!dtypes) return 1;
    PyObject *tensor = state == Py_None ? NULL : PyDict_GetItem(state, e->key);
    int dtype = tensor ? plain_dtype(tensor) : NOT_PLAIN;
    return dtype != NOT_PLAIN && dtypes >> dtype & 1 && (!e->value || plain_equals(tensor, e->value));
}

static int is_ready(PyObject *row, const expected *entries, Py_ssize_t count) {
    if (!is_row(row)) return 0;
    PyObject *weight = PyTuple_GetItem(row, WEIGHT), *state = PyTuple_GetItem(row, STATE);
    if (state != Py_None && !PyDict_Check(state)) return 0;
    if (plain_dtype(weight) == NOT_PLAIN || plain_dtype(PyTuple_GetItem(row, GRAD)) == NOT_PLAIN) return 0;
    if (plain_is_inference(weight)) return 0; /* Python knows whether it may be written now */
    for (Py_ssize_t i = 0; i < count; i++)
        if (!holds(state, weight, &entries[i])) return 0;
    return 1;
}

/* Requests what is_ready will read of a block of rows. */
static void prefetch_rows(PyObject *rows, Py_ssize_t start, const expected *entries, Py_ssize_t count) {
    PyObject *tensors[BLOCK * (2 + MAX_EXPECTED)];
    Py_ssize_t found = 0;
    for (Py_ssize_t i = start; i < start + BLOCK && i < PyList_Size(rows); i++) {
        PyObject *row = PyList_GetItem(rows, i);
        if (!is_row(row)) continue;
        tensors[found++] = PyTuple_GetItem(row, WEIGHT);
        tensors[found++] = PyTuple_GetItem(row, GRAD);
        PyObject *state = PyTuple_GetItem(row, STATE);
        for (Py_ssize_t k = 0; k < count && PyDict_CheckExact(state); k++)
            if ((tensors[found] = PyDict_GetItem(state, entries[k].key))) found++;
    }
    prefetch_tensors(tensors, found);
}

/* unready(rows, expected) -> list of indexes */
PyObject *unready_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows, *listed;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &rows, &PyTuple_Type, &listed)) return NULL;
    expected entries[MAX_EXPECTED];
    Py_ssize_t count = PyTuple_Size(listed);
    if (count > MAX_EXPECTED) {
        PyErr_SetString(PyExc_SystemError, "too much state is expected");
        return NULL;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        expected *e = &entries[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(listed, i), "UiiLL", &e->key, &e->dtypes, &e->small_dtypes,
                              &e->small_below, &e->value))
            return NULL;
    }
    PyObject *indexes = PyList_New(0);
    for (Py_ssize_t i = 0; indexes && i < PyList_Size(rows); i++) {
        if (i % BLOCK == 0) prefetch_rows(rows, i, entries, count);
        if (is_ready(PyList_GetItem(rows, i), entries, count)) continue;
        PyObject *index = PyLong_FromSsize_t(i);
        if (!index || PyList_Append(indexes, index)) Py_CLEAR(indexes);
        Py_XDECREF(index);
    }
    return indexes;
}
