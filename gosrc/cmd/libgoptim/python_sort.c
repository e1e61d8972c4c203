//go:build python

/* Sorts a step's rows: ready for the CPU's kernels, ready on another device, or odd, which Python must prepare.
 * In Python these checks would take longer than a small step, or than torch's fused one on a GPU. */
#include "python_call.h"

enum { BLOCK = 16, MAX_ENTRIES = 5 + 3 * GOPTIM_MAX_SLOTS + GOPTIM_MAX_SCALARS };

/* Kinds, as library.py names them. Above these bits, a kind on another device holds that device and its dtypes. */
enum { ODD = 0, DESCRIBED = 1, HERE = 2, KIND_BITS = 2, DTYPE_BITS = 3, DEVICE_BITS = 8 };

/* The flags of a library.Entry. */
enum { OPTIONAL = 1, NUMBER = 2, FLAT = 8, PYTHON_INT = 16 };
enum { IF_NARROW = 32, IF_WIDE = 64, IF_SMALL = 128, IF_LARGE = 256 };

typedef struct entry {
    PyObject *key;
    long dtypes, flags, value;
} entry;

/* A library.Expected. */
typedef struct expected {
    entry entries[MAX_ENTRIES];
    Py_ssize_t count;
    long long smallest;
    int offload, numbers_beside;
} expected;

static int read_expected(PyObject *tuple, void *result) {
    expected *e = result;
    PyObject *listed;
    if (!PyArg_ParseTuple(tuple, "O!Lpp", &PyTuple_Type, &listed, &e->smallest, &e->offload, &e->numbers_beside)) return 0;
    if ((e->count = PyTuple_Size(listed)) > MAX_ENTRIES) {
        PyErr_SetString(PyExc_SystemError, "too much state is expected");
        return 0;
    }
    for (Py_ssize_t i = 0; i < e->count; i++) {
        PyObject *fields = PyTuple_GetItem(listed, i);
        if (!PyTuple_GetItem(fields, 3)) return 0;
        e->entries[i] = (entry){PyTuple_GetItem(fields, 0), PyLong_AsLong(PyTuple_GetItem(fields, 1)),
                                PyLong_AsLong(PyTuple_GetItem(fields, 2)), PyLong_AsLong(PyTuple_GetItem(fields, 3))};
    }
    return !PyErr_Occurred();
}

static int is_float(int dtype) { return dtype != NOT_PLAIN && dtype <= GOPTIM_FLOAT64; }

static int is_among(int dtype, long dtypes) { return dtype != NOT_PLAIN && dtypes >> dtype & 1; }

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

/* Adds the dtype to the kind, if the object has one of these dtypes and the layout of the dense weight. */
static int add_alike(PyObject *object, long dtypes, const outline *weight, unsigned long long *kind) {
    outline tensor;
    if (!outline_of(object, &tensor) || !is_among(tensor.dtype, dtypes) || !is_beside(&tensor, weight) ||
        tensor.rank != weight->rank || tensor.count > tensor.room)
        return 0;
    for (int64_t i = 0; i < tensor.rank; i++) {
        int stride_matters = tensor.sizes[i] > 1; /* autograd gives a dimension of size 1 any stride */
        if (tensor.sizes[i] != weight->sizes[i] || (stride_matters && tensor.strides[i] != weight->strides[i])) return 0;
    }
    *kind = *kind << DTYPE_BITS | tensor.dtype;
    return 1;
}

static int is_right_on_the_cpu(PyObject *object, const entry *e) {
    int dtype = plain_dtype(object);
    if (!is_among(dtype, e->dtypes)) return 0;
    if (e->flags & FLAT) return plain_rank(object) == 1;
    return !e->value || plain_equals(object, e->value);
}

/* `beside` is the weight, if the state belongs on its device rather than on the CPU. */
static int is_right(PyObject *object, const entry *e, const expected *all, const outline *beside, unsigned long long *kind) {
    if (e->flags & PYTHON_INT) return PyLong_CheckExact(object);
    if (!beside) return is_right_on_the_cpu(object, e);
    if (!(e->flags & NUMBER)) return add_alike(object, e->dtypes, beside, kind);
    if (!all->numbers_beside || beside->place == ON_METAL) return is_right_on_the_cpu(object, e);
    outline number;
    return outline_of(object, &number) && is_among(number.dtype, e->dtypes) && is_beside(&number, beside);
}

/* `unmet` has the conditions that the weight does not meet, whose entries do not apply. */
static int is_state_ready(PyObject *state, const expected *all, long unmet, const outline *beside, unsigned long long *kind) {
    if (state != Py_None && !PyDict_Check(state)) return 0;
    Py_ssize_t left = state == Py_None ? 0 : PyDict_Size(state);
    for (const entry *e = all->entries; e < all->entries + all->count; e++) {
        if (e->flags & unmet) continue;
        PyObject *object = left ? PyDict_GetItemWithError(state, e->key) : NULL;
        if (object ? !is_right(object, e, all, beside, kind) : !(e->flags & OPTIONAL)) return 0;
        left -= object != NULL;
    }
    return 1;
}

static unsigned long long kind_of(PyObject *row, const expected *all) {
    PyObject *param = PyTuple_GetItem(row, WEIGHT), *grad = PyTuple_GetItem(row, GRAD), *state = PyTuple_GetItem(row, STATE);
    outline weight;
    int dtype = plain_dtype(param), here = dtype != NOT_PLAIN;
    if (!here) dtype = outline_of(param, &weight) && is_dense(&weight) ? weight.dtype : NOT_PLAIN;
    if (!is_float(dtype) || plain_is_inference(param)) return ODD; /* Python knows whether it may be written now */

    int small = 0;
    if (all->smallest) {
        PyObject *whole_size = PyTuple_GetItem(row, WHOLE_SIZE);
        small = (whole_size == Py_None ? plain_count(param) : PyLong_AsLongLong(whole_size)) < all->smallest;
    }
    long unmet = (small ? IF_LARGE : IF_SMALL) | (dtype == GOPTIM_FLOAT16 || dtype == GOPTIM_BFLOAT16 ? IF_WIDE : IF_NARROW);
    if (here) return is_float(plain_dtype(grad)) && plain_has_values(grad) && is_state_ready(state, all, unmet, NULL, NULL) ? HERE : ODD;

    enum { FLOATS = (2 << GOPTIM_FLOAT64) - 1 };
    unsigned long long kind = ((weight.device_type + 1) << DEVICE_BITS | (weight.device_index + 1)) << 1 | small;
    const outline *beside = all->offload && weight.place == AWAY ? NULL : &weight;
    int ready = PyTuple_GetItem(row, INDICES) == Py_None && add_alike(param, FLOATS, &weight, &kind) &&
                add_alike(grad, FLOATS, &weight, &kind) && plain_has_values(grad) && is_state_ready(state, all, unmet, beside, &kind);
    return ready ? kind << KIND_BITS : ODD;
}

/* After a forward and a backward pass none of a row's objects is in the cache, so a block's are requested first. */
static void prefetch_rows(PyObject *rows, Py_ssize_t start, const expected *all) {
    PyObject *tensors[BLOCK * (2 + MAX_ENTRIES)], *grads[BLOCK];
    Py_ssize_t found = 0, grad_count = 0;
    for (Py_ssize_t i = start; i < start + BLOCK && i < PyList_Size(rows); i++) {
        PyObject *row = PyList_GetItem(rows, i);
        if (!is_row(row)) continue;
        tensors[found++] = PyTuple_GetItem(row, WEIGHT);
        tensors[found++] = grads[grad_count++] = PyTuple_GetItem(row, GRAD);
        PyObject *state = PyTuple_GetItem(row, STATE);
        for (const entry *e = all->entries; e < all->entries + all->count && PyDict_CheckExact(state); e++) {
            PyObject *tensor = e->flags & OPTIONAL ? NULL : PyDict_GetItemWithError(state, e->key);
            if (tensor) tensors[found++] = tensor;
        }
    }
    prefetch_kinds(tensors, found);
    prefetch_storages(grads, grad_count);
}

/* The answer of `sort` so far. */
typedef struct spans {
    PyObject *list; /* of (kind, rows). NULL while every row has been ready here */
    PyObject *rows; /* of the last span, which the list owns */
    unsigned long long kind;
} spans;

/* Takes over the reference to the rows. */
static int begin_span(spans *s, unsigned long long kind, PyObject *rows) {
    if (!s->list) s->list = PyList_New(0);
    PyObject *span = rows && s->list ? Py_BuildValue("(KO)", kind, rows) : NULL;
    int status = span && !PyList_Append(s->list, span) ? GOPTIM_OK : PYTHON_ERROR;
    Py_XDECREF(span);
    Py_XDECREF(rows);
    s->rows = rows;
    s->kind = kind;
    return status;
}

static int add_to_span(spans *s, unsigned long long kind, PyObject *plain, PyObject *rows, Py_ssize_t index) {
    if (!s->list && kind == HERE) return GOPTIM_OK;
    if (!s->list && index && begin_span(s, HERE, PyList_GetSlice(rows, 0, index))) return PYTHON_ERROR;
    if ((!s->list || kind != s->kind) && begin_span(s, kind, PyList_New(0))) return PYTHON_ERROR;
    return PyList_Append(s->rows, plain) ? PYTHON_ERROR : GOPTIM_OK;
}

/* sort(rows, expected, describe, context) -> a list of (kind, plain rows), or None if all are ready here as they stand */
PyObject *sort_rows(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows, *describe, *context;
    expected all;
    if (!PyArg_ParseTuple(args, "O!O&OO", &PyList_Type, &rows, read_expected, &all, &describe, &context)) return NULL;
    spans s = {0};
    for (Py_ssize_t i = 0; i < PyList_Size(rows); i++) {
        if (i % BLOCK == 0) prefetch_rows(rows, i, &all);
        PyObject *row = PyList_GetItem(rows, i);
        unsigned long long kind = is_row(row) ? kind_of(row, &all) : ODD;
        PyObject *plain = kind == ODD ? PyObject_CallFunctionObjArgs(describe, row, context, NULL) : Py_NewRef(row);
        if (kind == ODD && plain && is_row(plain) && (kind = kind_of(plain, &all)) != ODD) kind |= DESCRIBED;
        int failed = PyErr_Occurred() || add_to_span(&s, kind, plain, rows, i);
        Py_XDECREF(plain);
        if (failed) {
            Py_XDECREF(s.list);
            return NULL;
        }
    }
    return s.list ? s.list : Py_NewRef(Py_None);
}

/* are_plain(list of tensors) -> whether all are floats that the CPU's kernels can read as they stand */
PyObject *are_plain(PyObject *Py_UNUSED(module), PyObject *tensors) {
    int plain = 1;
    for (Py_ssize_t i = 0; plain && i < PyList_Size(tensors); i++)
        plain = is_float(plain_dtype(PyList_GetItem(tensors, i))) && plain_has_values(PyList_GetItem(tensors, i));
    return PyErr_Occurred() ? NULL : PyBool_FromLong(plain);
}
