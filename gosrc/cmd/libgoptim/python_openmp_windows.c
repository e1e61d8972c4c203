//go:build python

/* Torch's OpenMP runtime on Windows has no GOMP_parallel. This builds one from the two calls that MSVC makes
 * for a parallel region, which are the ones that torch's own operators make. */
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include "goptim.h"

static void (*set_num_threads)(int count);
static void (*fork_team)(BOOL in_parallel, int argument_count, void *work, ...);

static void parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
    (void)flags;
    set_num_threads((int)threads); /* for the next region alone */
    fork_team(TRUE, 1, (void *)work, data);
}

/* Returns NULL if torch has not loaded Intel's runtime. The loader calls this once, through ctypes. */
__declspec(dllexport) goptim_parallel goptim_private_torch_team(void) {
    HMODULE runtime = GetModuleHandleW(L"libiomp5md.dll");
    if (!runtime) return NULL;
    set_num_threads = (void *)GetProcAddress(runtime, "_vcomp_set_num_threads");
    fork_team = (void *)GetProcAddress(runtime, "_vcomp_fork");
    return set_num_threads && fork_team ? parallel : NULL;
}
