/* goptim._pool. It is apart from goptim._native, so that reusing memory does not start the Go runtime. */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <string.h>

#include "imports.h"
#include "pages.h"
#include "pool.h"

static bool is_glibcs(void *function) {
    Dl_info its, glibcs;
    return dladdr(function, &its) && dladdr((void *)gnu_get_libc_version, &glibcs) && its.dli_fbase == glibcs.dli_fbase;
}

typedef int audit_hook(const char *event, PyObject *arguments, void *data);

static int on_audit(const char *event, PyObject *Py_UNUSED(arguments), void *Py_UNUSED(data)) {
    if (!strncmp(event, "resource.", strlen("resource."))) pool_expect_limit();
    return 0;
}

/* Memory that is spare when the program sets itself a limit must not count against it. A hook in Python would slow
 * every call of id(), and the function that adds one in C is outside the stable ABI, so it is looked up. */
static int watch_limits(void) {
    int (*add)(audit_hook *, void *) = (int (*)(audit_hook *, void *))dlsym(RTLD_DEFAULT, "PySys_AddAuditHook");
    return add ? add(on_audit, NULL) : 0;
}

/* install(period_ms): makes torch allocate from the pool. Returns None, or why it cannot, with nothing changed. */
static PyObject *install(PyObject *Py_UNUSED(module), PyObject *args) {
    int period_ms;
    if (!PyArg_ParseTuple(args, "i", &period_ms)) return NULL;
    bool preloaded = !is_glibcs((void *)posix_memalign) || !is_glibcs((void *)calloc);
    const char *obstacle = preloaded ? "another allocator is preloaded" : put_pool_under_torch(period_ms);
    if (!obstacle && watch_limits()) return NULL;
    return Py_BuildValue("z", obstacle);
}

static PyObject *is_limited(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyBool_FromLong(pages_are_limited());
}

static PyObject *reused_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(pool_measure().reused);
}

static PyMethodDef methods[] = {
    {"install", install, METH_VARARGS, NULL},
    {"is_limited", is_limited, METH_NOARGS, NULL},
    {"reused_bytes", reused_bytes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "goptim._pool", .m_methods = methods};

PyMODINIT_FUNC PyInit__pool(void) { return PyModuleDef_Init(&definition); }
