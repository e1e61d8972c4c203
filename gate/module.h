#ifndef GOPTIM_GATE_MODULE_H
#define GOPTIM_GATE_MODULE_H

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>

typedef void *tensor;

/* The functions of torch's stable C shim that this module calls. Each returns 0 if it succeeded. */
extern struct shim {
    int32_t (*get_dtype)(tensor, int32_t *);
    int32_t (*get_dim)(tensor, int64_t *);
    int32_t (*get_numel)(tensor, int64_t *);
    int32_t (*get_sizes)(tensor, int64_t **);
    int32_t (*from_blob)(void *data, int64_t rank, const int64_t *sizes, const int64_t *strides, int64_t offset,
                         int32_t dtype, int32_t device_type, int32_t device_index, tensor *result);
    int32_t (*release)(tensor);
    int32_t (*copy)(tensor to, tensor from, int32_t non_blocking);
    int32_t (*baddbmm)(tensor out, tensor addend, tensor left, tensor right, double beta, double alpha);
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void *), void *);
    /* These return a code. */
    int32_t (*float32)(void);
    int32_t (*float16)(void);
    int32_t (*cpu)(void);
} shim;

/* A converter for PyArg_ParseTuple, from an int to any pointer. */
int read_address(PyObject *number, void *result);

/* Runs of consecutive elements, whose starts lie `stride` elements apart. */
typedef struct runs {
    int64_t count, length, stride;
} runs;

/* Converts runs of float16 or bfloat16, and lays them end to end. On x86 the CPU must have AVX2. Returns false, having
 * done nothing, if torch's copy is to do it. */
bool widen_runs(float *to, const uint16_t *from, runs of, bool is_half);

PyObject *set_route(PyObject *module, PyObject *args);
PyObject *bernoulli_gate(PyObject *module, PyObject *args);
PyObject *multiply(PyObject *module, PyObject *args);

#endif
