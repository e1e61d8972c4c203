#include "_cgo_export.h"

typedef struct task {
    uintptr_t handle;
    thread_number_function number;
} task;

static void work(void *data) {
    const task *t = data;
    goptim_private_work(t->handle, t->number ? t->number() : -1);
}

void run_on_team(goptim_parallel parallel, thread_number_function number, uintptr_t handle, unsigned count) {
    parallel(work, &(task){handle, number}, count, 0);
}
