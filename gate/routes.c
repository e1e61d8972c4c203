/* The gate stands in torch's dispatch table in place of an operator's CPU kernel. It sends some calls to a kernel
 * written in Python, and the rest to torch's own without entering Python. It is a boxed kernel, which takes its
 * arguments from a stack, so one function serves every operator. Torch's exceptions unwind through it. */
#include "module.h"

/* A c10::IValue. Where it holds a tensor, its address is a handle for torch's C shim. */
typedef struct value {
    void *payload;
    int64_t tag;
} value;

/* A std::vector<c10::IValue>, with the arguments at its end. */
typedef struct stack {
    value *begin, *end;
} stack;

/* `handle` is a c10::OperatorHandle, whose first word identifies the operator. */
typedef void (*boxed_kernel)(void *functor, void *const *handle, uint64_t keys, stack *arguments);

enum { MOST_ROUTES = 64, DTYPES = 64, CLOSED = -1 };

/* See _patch/operators.py for these two. */
typedef struct threshold {
    int32_t least, per_element;
} threshold;

typedef struct route {
    void *identity;
    boxed_kernel original, replacement;
    void *replacement_functor;
    void *const *replacement_handle;
    int arguments;
    int first, count;             /* the operands */
    int shared;                   /* a bit for each dimension of the first */
    threshold thresholds[DTYPES]; /* by the shim's code for the first's dtype */
} route;

/* The GIL orders the writers. Readers do not hold it, so a route is whole before it is counted, and stays for good. */
static route routes[MOST_ROUTES];
static int route_count;

static route *route_of(void *identity) {
    int count = __atomic_load_n(&route_count, __ATOMIC_ACQUIRE);
    for (int i = 0; i < count; i++)
        if (routes[i].identity == identity) return &routes[i];
    return NULL;
}

static bool reaches(const route *by, value *operands, double least, double per_element) {
    double work = 1, all_elements = 0;
    for (int i = 0; i < by->count; i++) {
        int64_t rank, *sizes;
        if (shim.get_dim(&operands[i], &rank) || shim.get_sizes(&operands[i], &sizes)) return false;
        double elements = 1;
        int shared = i ? 0 : by->shared;
        for (int64_t dim = 0; dim < rank; dim++, shared >>= 1) {
            elements *= (double)sizes[dim];
            if (!(shared & 1)) work *= (double)sizes[dim];
        }
        all_elements += elements;
    }
    return work >= least + per_element * all_elements;
}

static bool is_diverted(const route *by, const stack *arguments) {
    value *operands = arguments->end - by->arguments + by->first;
    int32_t dtype;
    if (shim.get_dtype(operands, &dtype) || dtype < 0 || dtype >= DTYPES) return false;
    int32_t least = __atomic_load_n(&by->thresholds[dtype].least, __ATOMIC_RELAXED);
    int32_t per_element = __atomic_load_n(&by->thresholds[dtype].per_element, __ATOMIC_RELAXED);
    /* A thread that Python does not know may be a worker whose caller holds the GIL while it waits. */
    return least != CLOSED && reaches(by, operands, least, per_element) && PyGILState_GetThisThreadState();
}

static void gate(void *functor, void *const *handle, uint64_t keys, stack *arguments) {
    const route *by = route_of(*handle);
    if (is_diverted(by, arguments))
        by->replacement(by->replacement_functor, by->replacement_handle, keys, arguments);
    else
        by->original(functor, handle, keys, arguments);
}

/* From a dict of (least, per_element) by code. */
static int read_thresholds(PyObject *given, void *result) {
    threshold *thresholds = result;
    for (int dtype = 0; dtype < DTYPES; dtype++) thresholds[dtype] = (threshold){CLOSED, 0};
    PyObject *key, *pair;
    for (Py_ssize_t position = 0; PyDict_Next(given, &position, &key, &pair);) {
        size_t dtype = PyLong_AsSize_t(key);
        if (dtype >= DTYPES) {
            PyErr_Format(PyExc_RuntimeError, "no dtype has the code %R", key);
            return 0;
        }
        if (!PyArg_ParseTuple(pair, "ii", &thresholds[dtype].least, &thresholds[dtype].per_element)) return 0;
    }
    return 1;
}

/* Adds a route, or replaces the thresholds of a known one. Returns the address of the gate. */
PyObject *set_route(PyObject *Py_UNUSED(module), PyObject *args) {
    route given;
    if (!PyArg_ParseTuple(args, "O&O&(O&O&O&)i(iii)O&", read_address, &given.identity, read_address, &given.original,
                          read_address, &given.replacement, read_address, &given.replacement_functor, read_address,
                          &given.replacement_handle, &given.arguments, &given.first, &given.count, &given.shared,
                          read_thresholds, given.thresholds))
        return NULL;
    route *known = route_of(given.identity);
    if (known) {
        for (int dtype = 0; dtype < DTYPES; dtype++) {
            threshold *to = &known->thresholds[dtype], from = given.thresholds[dtype];
            __atomic_store_n(&to->per_element, from.per_element, __ATOMIC_RELAXED);
            __atomic_store_n(&to->least, from.least, __ATOMIC_RELAXED);
        }
    } else if (route_count < MOST_ROUTES) {
        routes[route_count] = given;
        __atomic_store_n(&route_count, route_count + 1, __ATOMIC_RELEASE);
    } else {
        return PyErr_Format(PyExc_RuntimeError, "at most %d operators can be overridden", MOST_ROUTES);
    }
    return PyLong_FromVoidPtr((void *)gate);
}
