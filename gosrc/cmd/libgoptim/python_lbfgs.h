/* Include it after Python.h. */

/* two_loops((direction, alphas, *steps, *changes, *rhos), scale, threads) -> "", or why nothing was done. */
PyObject *two_loops(PyObject *module, PyObject *args);
