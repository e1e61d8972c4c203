/* Reads torch tensors for the extension module. */
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "goptim.h"

/* A status beyond goptim_status: Python must prepare this tensor first, or leave it to torch. */
enum { NEEDS_PYTHON = GOPTIM_FAULT + 1, PYTHON_ERROR = -1 };

enum { INLINE_RANK = 2 };

/* Where one goptim_tensor comes from. */
typedef struct source {
    PyObject *object; /* a CPU tensor, or a tuple (storage, bytes, offset, shape, strides, dtype, device) */
    Py_ssize_t index; /* what an error reports */
    void *impl;
    /* Sizes and strides are copied, since other threads run while the library works. */
    int64_t *allocated;
    int64_t small[2 * INLINE_RANK];
} source;

/* bind_torch(address_of, plain_types, layout): looks up torch's C functions. Until it succeeds, no tensor is plain. */
PyObject *bind_torch(PyObject *module, PyObject *args);

enum { NOT_PLAIN = -1 };

/* The goptim_dtype of a strided CPU tensor of torch's own classes, or NOT_PLAIN. */
int plain_dtype(PyObject *object);

/* Request what says these tensors' dtypes and devices; their storages; or all that describes them, their gradients and versions. */
void prefetch_kinds(PyObject **objects, Py_ssize_t count);
void prefetch_storages(PyObject **objects, Py_ssize_t count);
void prefetch_bookkeeping(PyObject **objects, Py_ssize_t count);

/* A strided tensor of torch's own classes, on any device. The arrays are torch's, and last while the GIL is held. */
typedef struct outline {
    int dtype;
    enum { ON_CPU, ON_METAL, ON_META, AWAY } place; /* AWAY: on a device with memory of its own */
    int32_t device_type, device_index;
    int64_t rank, *sizes, *strides;
    int64_t count, room; /* its elements, and how many its storage holds from the first on */
} outline;

/* Returns whether the object is such a tensor, with a goptim_dtype. */
int outline_of(PyObject *object, outline *tensor);

/* Whether a plain tensor was made in inference mode. */
int plain_is_inference(PyObject *plain);

/* Whether a plain tensor's values are in memory, as those of a lazy zero or of a freed storage are not. */
int plain_has_values(PyObject *plain);

/* The number of elements and of dimensions of a plain tensor, and whether it is this one int64. */
int64_t plain_count(PyObject *plain);
int64_t plain_rank(PyObject *plain);
int plain_equals(PyObject *plain, int64_t value);

/* Describes each source's object. Returns GOPTIM_OK, or NEEDS_PYTHON or PYTHON_ERROR with the index at fault.
 * The caller sets `allocated` to NULL before, and frees it after. */
int read_tensors(source *sources, goptim_tensor *tensors, Py_ssize_t count, int64_t *index);

/* The same, but it also takes mps tensors, for a caller that has waited for torch's queue. */
int read_tensors_with_metal(source *sources, goptim_tensor *tensors, Py_ssize_t count, int64_t *index);
