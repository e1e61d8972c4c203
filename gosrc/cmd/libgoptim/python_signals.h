/* A signal handler without SA_ONSTACK would run on a goroutine's small stack, and overwrite the heap beside it.
 * Go adds the flag to the handlers that it finds when it starts. These functions see to those installed since.
 * All but `end_guard` need the GIL. */
#include <signal.h>

/* Adds the flag to every handler. */
void keep_handlers_off_go_stacks(void);

typedef struct signal_guard {
    int blocking;
#ifndef _WIN32
    sigset_t before;
#endif
} signal_guard;

/* The same for one call, which `end_guard` must follow. If the call is `brief`, and so stays on this thread, it may
 * hold signals back instead: asking for every handler takes longer than a small network's whole kernel. */
void begin_guard(signal_guard *guard, int brief);
void end_guard(const signal_guard *guard);
