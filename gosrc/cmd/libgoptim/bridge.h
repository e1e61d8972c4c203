/* What the library's Go and C files share beyond the public header. */
#include "goptim.h"

/* Go cannot write `const`, and its exports must match the header's prototypes. */
typedef const goptim_tensor const_tensor;
typedef const goptim_threads const_threads;
typedef const goptim_draw const_draw;

typedef int (*thread_number_function)(void);

/* Calls the Go function behind `handle` on each thread of a team, with the thread's number, or -1 for want of one. */
void run_on_team(goptim_parallel parallel, thread_number_function number, uintptr_t handle, unsigned count);
