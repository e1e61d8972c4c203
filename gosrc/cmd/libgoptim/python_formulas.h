/* The formulas of internal/shared, for the extension module's C and for Python. None of them enters Go. */
#include "shared_gen.h"

/* Whether a view of torch's, whose strides are never negative, lies within its storage. */
static inline int within_storage(int64_t bytes, int64_t element_size, int64_t offset, int64_t rank, const int64_t *sizes,
                                 const int64_t *strides) {
    int64_t high = offset + 1;
    for (int64_t i = 0; i < rank; i++) {
        if (sizes[i] == 0) return 1;
        high += reach(sizes[i], strides[i]);
    }
    return holds(bytes, element_size, offset, high);
}

/* clip_factor(norm, max_norm) -> float */
PyObject *clip_factor_of(PyObject *module, PyObject *args);

/* within_storage(bytes, element_size, offset, shape, strides) -> bool */
PyObject *view_within_storage(PyObject *module, PyObject *args);
