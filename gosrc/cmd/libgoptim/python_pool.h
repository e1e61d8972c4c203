/* A pool for the memory of torch's larger CPU tensors, on Linux. */
#ifndef GOPTIM_PYTHON_POOL_H
#define GOPTIM_PYTHON_POOL_H

#include <stdbool.h>
#include <stddef.h>

#pragma GCC visibility push(hidden)

/* Reserves address space, once. Spare memory goes back to the system after one to two periods without use. */
bool pool_open(int period_ms);

/* Stand-ins for posix_memalign and free. They pass on whatever is not the pool's. */
int pool_memalign(void **result, size_t alignment, size_t bytes);
void pool_free(void *data);

#pragma GCC visibility pop

#endif
