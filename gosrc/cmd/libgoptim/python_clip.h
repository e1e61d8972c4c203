/* Include it after Python.h. */

/* clip_small(list of gradients, max_norm, on_written) -> the norm, or None with nothing done. */
PyObject *clip_small(PyObject *module, PyObject *args);
