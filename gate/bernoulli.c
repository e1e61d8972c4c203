/* An unboxed gate for bernoulli_, since boxing the arguments for the gate of routes.c would slow a small mask by a
 * tenth. It sends a large mask back to torch's dispatcher, with a key under which the Python kernel is registered. */
#include "module.h"

/* These are C++ functions. Under the Itanium ABI a Tensor& and a std::optional<Generator> both pass as addresses. */
static tensor (*original)(void *functor, uint64_t keys, tensor mask, double p, void *generator);
static tensor (*redispatch)(uint64_t keys, tensor mask, double p, void *generator);

static unsigned long long detour_keys;
static long long fewest;

static tensor gate(void *functor, uint64_t keys, tensor mask, double p, void *generator) {
    int64_t elements;
    if (shim.get_numel(mask, &elements) || elements < fewest || !PyGILState_GetThisThreadState())
        return original(functor, keys, mask, p, generator);
    return redispatch(detour_keys, mask, p, generator);
}

/* bernoulli_gate(torch's kernel, the operator's `redispatch`, keys, fewest elements) -> the address of the gate */
PyObject *bernoulli_gate(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "O&O&KL", read_address, &original, read_address, &redispatch, &detour_keys, &fewest))
        return NULL;
    return PyLong_FromVoidPtr((void *)gate);
}
