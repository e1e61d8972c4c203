/* Built as libc10.so, it gets memory as torch's does. */
#include <stdlib.h>

char *c10_allocate(size_t alignment, size_t bytes) {
    void *data;
    if (posix_memalign(&data, alignment, bytes)) abort();
    return data;
}

void c10_free(char *data) { free(data); }
