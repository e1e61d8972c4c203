/* Draws torch's Bernoulli masks from torch's own generator. Include it after Python.h. */

/* idle_mutex() -> the bytes of a std::mutex that nobody has held, or None where draw_mask cannot lock one. */
PyObject *idle_mutex(PyObject *module, PyObject *args);

/* draw_mask((address, length, element size, bits of a one), probability, (address of the mutex, of the twister))
 * -> whether it drew. If not, nothing has changed. */
PyObject *draw_mask(PyObject *module, PyObject *args);
