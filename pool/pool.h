/* A pool for the memory of torch's larger CPU tensors, on Linux. */
#ifndef GOPTIM_POOL_H
#define GOPTIM_POOL_H

#include <stdbool.h>
#include <stddef.h>

/* Call it before the others. Spare memory goes back to the system after one to two periods without use. */
bool pool_open(int period_ms);

/* Stand-ins for posix_memalign and free. They pass on whatever is not the pool's. */
int pool_memalign(void **result, size_t alignment, size_t bytes);
void pool_free(void *data);

/* Gives all spare memory back, and looks at the process's limits before it keeps any again. */
void pool_expect_limit(void);

typedef struct pool_usage {
    size_t reused; /* the bytes of this process's tensors that lay where others had lain */
    size_t held;
} pool_usage;

pool_usage pool_measure(void);

#endif
