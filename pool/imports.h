/* Every CPU tensor's memory comes from one call of posix_memalign in libc10, and goes back through one call of free.
 * Both go through libc10's table of imports, so writing our functions there takes effect in a running process, for
 * that library alone, and keeps torch's profiler and its errors as they are. */
#ifndef GOPTIM_IMPORTS_H
#define GOPTIM_IMPORTS_H

/* Returns NULL, or why it cannot, with nothing changed. */
const char *put_pool_under_torch(int period_ms);

#endif
