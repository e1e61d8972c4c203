/* What the extension module's functions share: one call's tensors, threads and refusal. */
#include "python_tensor.h"

/* The tensors of one call. It holds a reference to each, since other threads run while the library works. */
typedef struct reading {
    goptim_tensor *tensors;
    source *sources;
    Py_ssize_t count;
    goptim_error error;
} reading;

/* Returns GOPTIM_OK or PYTHON_ERROR. Either way, `finish` must follow. */
int begin(reading *r, Py_ssize_t capacity);

/* Queues an object, and returns where read_all will describe it. */
const goptim_tensor *add(reading *r, PyObject *object, Py_ssize_t index);

int read_all(reading *r);

/* Begins a reading, and reads a tuple of tensors into it. */
int read_tuple(reading *r, PyObject *tensors);

/* Frees the reading. Returns whether the status is GOPTIM_OK, and otherwise sets an exception. */
int finish(reading *r, int status);

/* A converter from (the address of GOMP_parallel, count) to goptim_threads. */
int read_threads(PyObject *pair, void *result);

/* The fields of a library.Row. */
enum { POSITION, WEIGHT, GRAD, STATE, FIRST, FLAGS, INDICES, WHOLE_SIZE, ROW_FIELDS };

static inline int is_row(PyObject *row) { return PyTuple_Check(row) && PyTuple_Size(row) == ROW_FIELDS; }

/* The functions of python_collect.c, python_sort.c and python_step.c. */
PyObject *collect_rows(PyObject *module, PyObject *args);
PyObject *apply_rows(PyObject *module, PyObject *args);
PyObject *sort_rows(PyObject *module, PyObject *args);
PyObject *are_plain(PyObject *module, PyObject *tensors);
