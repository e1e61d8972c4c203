/* goptim._gate. It is apart from goptim._native, so that overriding an operator does not start the Go runtime. */
#include "module.h"

#include <string.h>

struct shim shim;

int read_address(PyObject *number, void *result) {
    void *address = PyLong_AsVoidPtr(number);
    memcpy(result, &address, sizeof address);
    return !PyErr_Occurred();
}

/* bind_torch(lookup): `lookup` gives the address of a function by its name. Call this before any other. */
static PyObject *bind_torch(PyObject *Py_UNUSED(module), PyObject *lookup) {
    const struct {
        const char *name;
        void *field;
    } functions[] = {
        {"aoti_torch_get_dtype", &shim.get_dtype},
        {"aoti_torch_get_dim", &shim.get_dim},
        {"aoti_torch_get_numel", &shim.get_numel},
        {"aoti_torch_get_sizes", &shim.get_sizes},
        {"aoti_torch_create_tensor_from_blob", &shim.from_blob},
        {"aoti_torch_delete_tensor_object", &shim.release},
        {"aoti_torch_copy_", &shim.copy},
        {"aoti_torch_cpu_baddbmm_out", &shim.baddbmm},
        {"torch_parallel_for", &shim.parallel_for},
        {"aoti_torch_dtype_float32", &shim.float32},
        {"aoti_torch_dtype_float16", &shim.float16},
        {"aoti_torch_device_type_cpu", &shim.cpu},
    };
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        PyObject *address = PyObject_CallFunction(lookup, "s", functions[i].name);
        int is_read = address && read_address(address, functions[i].field);
        Py_XDECREF(address);
        if (!is_read) return NULL;
    }
    return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"bind_torch", bind_torch, METH_O, NULL},
    {"set_route", set_route, METH_VARARGS, NULL},
    {"bernoulli_gate", bernoulli_gate, METH_VARARGS, NULL},
    {"multiply", multiply, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "goptim._gate", .m_methods = methods};

PyMODINIT_FUNC PyInit__gate(void) { return PyModuleDef_Init(&definition); }
