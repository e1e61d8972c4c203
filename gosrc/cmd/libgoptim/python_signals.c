//go:build python

#include "python_signals.h"

#ifdef _WIN32

void keep_handlers_off_go_stacks(void) {}

void begin_guard(signal_guard *guard, int brief) { (void)guard, (void)brief; }

void end_guard(const signal_guard *guard) { (void)guard; }

#else

#include <pthread.h>
#include <time.h>

/* Go's idle threads need the flag too, so even brief calls do not put it off for longer than this. */
static const double LONGEST_DELAY = 0.01; /* seconds */
static double last_flagged = -1;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void add_flag(int number) {
    struct sigaction action;
    if (sigaction(number, NULL, &action) || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
        action.sa_flags & SA_ONSTACK)
        return;
    action.sa_flags |= SA_ONSTACK;
    sigaction(number, &action, NULL);
}

void keep_handlers_off_go_stacks(void) {
    for (int number = 1; number < 32; number++) add_flag(number);
    last_flagged = now();
}

void begin_guard(signal_guard *guard, int brief) {
    guard->blocking = brief && now() - last_flagged < LONGEST_DELAY;
    if (!guard->blocking) {
        keep_handlers_off_go_stacks();
        return;
    }
    /* A memory fault cannot wait. */
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    add_flag(SIGSEGV);
    add_flag(SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &guard->before);
}

void end_guard(const signal_guard *guard) {
    if (guard->blocking) pthread_sigmask(SIG_SETMASK, &guard->before, NULL);
}

#endif
