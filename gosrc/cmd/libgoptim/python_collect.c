//go:build python

/* Lists a step's rows. After a forward and a backward pass none of their objects is in the cache, so it works on
 * blocks of parameters whose memory it requests first. */
#include "python_call.h"

enum { BLOCK = 16 };

/* A tensor's hash runs Python code. State is usually in the parameters' order, so the next entry is tried first. */
static PyObject *state_of(PyObject *param, PyObject *states, Py_ssize_t *cursor) {
    PyObject *key, *state;
    Py_ssize_t next = *cursor;
    if (!PyDict_Next(states, &next, &key, &state) || key != param)
        return PyObject_CallMethod(states, "get", "(O)", param);
    *cursor = next;
    return Py_NewRef(state);
}

static void prefetch_states(PyObject *states, Py_ssize_t cursor) {
    PyObject *state;
    for (int i = 0; i < BLOCK && PyDict_Next(states, &cursor, NULL, &state); i++) __builtin_prefetch(state);
}

/* `fields` has all but the position. */
static int append_row(PyObject *rows, PyTypeObject *type, Py_ssize_t position, PyObject **fields) {
    PyObject *number = fields[POSITION] = PyLong_FromSsize_t(position);
    PyObject *row = number ? PyType_GenericAlloc(type, ROW_FIELDS) : NULL;
    for (int field = 0; row && field < ROW_FIELDS; field++) PyTuple_SetItem(row, field, Py_NewRef(fields[field]));
    if (row) PyObject_GC_UnTrack(row); /* it is in no cycle, and many rows would set the collector to walk them */
    int failed = !row || PyList_Append(rows, row);
    Py_XDECREF(number);
    Py_XDECREF(row);
    return failed;
}

/* collect(list of parameters, dict of states, first position, blank row) -> list of rows.
 * Each row has the blank one's type, and its values in the fields after the state. */
PyObject *collect_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    static PyObject *grad_name;
    PyObject *params, *states, *blank, *block[BLOCK], *fields[ROW_FIELDS];
    Py_ssize_t first, cursor = 0;
    if (!PyArg_ParseTuple(args, "O!O!nO!", &PyList_Type, &params, &PyDict_Type, &states, &first, &PyTuple_Type, &blank))
        return NULL;
    if (!grad_name && !(grad_name = PyUnicode_InternFromString("grad"))) return NULL;
    for (int field = 0; field < ROW_FIELDS; field++)
        if (!(fields[field] = PyTuple_GetItem(blank, field))) return NULL;
    PyObject *rows = PyList_New(0);
    for (Py_ssize_t i = 0; rows && i < PyList_Size(params); i++) {
        if (i % BLOCK == 0) {
            Py_ssize_t count = 0;
            for (; count < BLOCK && i + count < PyList_Size(params); count++) block[count] = PyList_GetItem(params, i + count);
            prefetch_states(states, cursor);
            prefetch_bookkeeping(block, count);
        }
        PyObject *param = Py_NewRef(PyList_GetItem(params, i));
        PyObject *grad = PyObject_GetAttr(param, grad_name), *state = NULL;
        if (grad != Py_None) {
            state = grad ? state_of(param, states, &cursor) : NULL;
            fields[WEIGHT] = param, fields[GRAD] = grad, fields[STATE] = state;
            if (!state || append_row(rows, Py_TYPE(blank), first + i, fields)) Py_CLEAR(rows);
        }
        Py_XDECREF(state);
        Py_XDECREF(grad);
        Py_DECREF(param);
    }
    return rows;
}
