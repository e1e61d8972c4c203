/* Include it after Python.h. */

/* reuse_memory(period_ms): makes torch allocate from the pool. Returns None, or why it cannot, with nothing changed. */
PyObject *reuse_memory(PyObject *module, PyObject *args);
