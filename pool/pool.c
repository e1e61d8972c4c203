/* malloc unmaps a large block when it is freed, so each backward pass faults its gradients in again. This pool
 * keeps the pages. It has two layers over one stretch of addresses, which it does not reserve:
 *
 *   blocks    say where tensors lie.
 *   granules  say which memory is mapped. One that no tensor touches is spare.
 *
 * Spare granules go back to the system when the pool holds more than its tensors ever needed at once (plus a
 * little), when the process grows past its peak, when they go unused for a while, and before a fork. Under a limit
 * on memory there are none. */
#define _GNU_SOURCE
#include "pool.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "blocks.h"
#include "pages.h"

enum {
    SMALLEST = 32 << 10, /* malloc is quicker below this, and keeps the memory itself */
    LINE = 64,
    SLACK = 16 << 20, /* what may be held beyond the peak: this, and a share of the peak */
    SLACK_SHARE = 16,
    SPACE_PER_MEMORY = 4, /* holes take addresses too */
    TICK_MS = 20,
    /* glibc maps a block afresh if it is larger than any that was freed, within these bounds. Programs rely by
     * accident on the zeros that it then holds. */
    LEAST_CLEARED = 128 << 10,
    ALWAYS_CLEARED = (32 << 20) - (4 << 10),
};

typedef struct granule {
    uint32_t used; /* how far into it tensors have lain */
    uint8_t tensors;
    bool held;
    bool stale; /* spare since the last sweep */
} granule;

static struct {
    pthread_mutex_t lock;
    char *base;
    size_t space, memory; /* the bytes that blocks may span, and the machine's */
    granule *granules;
    size_t top, held, spare;   /* in granules */
    size_t live, peak, reused; /* in bytes */
    size_t cleared_above;
    size_t process_peak; /* when there was last little spare memory */
    unsigned generation; /* how many forks lie behind this process */
    int period_ms;
    bool sweeping;
    bool may_be_limited;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .cleared_above = LEAST_CLEARED};

static size_t first_granule(const block *b) { return b->start / GRANULE; }

static size_t granules_below(size_t offset) { return (offset + GRANULE - 1) / GRANULE; }

static size_t end_granule(const block *b) { return granules_below(b->start + b->size); }

static char *address_of(size_t index) { return pool.base + index * GRANULE; }

static bool is_spare(size_t index) { return pool.granules[index].held && !pool.granules[index].tensors; }

static void give_back(size_t index) {
    if (munmap(address_of(index), GRANULE)) return; /* the process has too many mappings to split one */
    pool.granules[index] = (granule){0};
    pool.held--;
    pool.spare--;
}

/* From the top down: in a loop, the granule that has waited longest is the next one needed. */
static void shrink_to(size_t bytes) {
    for (size_t index = pool.top; index && pool.spare && pool.held * GRANULE > bytes;)
        if (is_spare(--index)) give_back(index);
}

/* Asking takes two system calls, which would slow small tensors if there were no cause for it. */
static bool is_limited(size_t bytes) {
    if (pool.may_be_limited || bytes >= GRANULE) pool.may_be_limited = pages_are_limited();
    return pool.may_be_limited;
}

static void sweep(void) {
    for (size_t index = 0; index < pool.top; index++) {
        if (!is_spare(index)) continue;
        if (pool.granules[index].stale)
            give_back(index);
        else
            pool.granules[index].stale = true;
    }
    if (pool.peak > pool.held * GRANULE) pool.peak = pool.held * GRANULE;
}

static bool has_much_spare(void) { return pool.spare * GRANULE > SLACK; }

/* NumPy's arrays, for one, cannot use spare memory, and must not come on top of it. */
static void make_way(void) {
    size_t peak = pages_peak();
    if (is_limited(GRANULE) || (has_much_spare() && peak > pool.process_peak + SLACK)) shrink_to(0);
    if (!has_much_spare()) pool.process_peak = peak;
}

static void *sweep_while_any_is_spare(void *unused) {
    bool again = true;
    for (int waited = TICK_MS; again; waited += TICK_MS) {
        poll(NULL, 0, TICK_MS);
        pthread_mutex_lock(&pool.lock);
        make_way();
        if (waited >= pool.period_ms) {
            waited = 0;
            sweep();
            again = pool.sweeping = pool.spare > 0;
        }
        pthread_mutex_unlock(&pool.lock);
    }
    return unused;
}

/* The thread takes no signal: those are the program's. */
static void start_sweeping(void) {
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pool.sweeping = pthread_create(&thread, NULL, sweep_while_any_is_spare, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pool.sweeping) pthread_detach(thread);
}

/* Maps what the block lacks, as spare granules. */
static bool hold(const block *b) {
    for (size_t index = first_granule(b), end = end_granule(b); index < end; index++) {
        size_t count = 0;
        while (index + count < end && !pool.granules[index + count].held) count++;
        if (count && !pages_map(address_of(index), count * GRANULE)) return false;
        pool.held += count;
        pool.spare += count;
        for (; count; count--) pool.granules[index++].held = true;
        if (index > pool.top) pool.top = index;
    }
    return true;
}

static void occupy(size_t index, const block *b) {
    granule *g = &pool.granules[index];
    size_t origin = index * GRANULE, start = b->start > origin ? b->start - origin : 0;
    size_t end = index + 1 < end_granule(b) ? GRANULE : b->start + b->size - origin;
    if (g->used > start) pool.reused += (g->used < end ? g->used : end) - start;
    if (g->used < end) g->used = (uint32_t)end;
    pool.spare -= is_spare(index);
    g->tensors++;
    g->stale = false;
}

static block *take(size_t size) {
    block *taken = is_limited(size) ? NULL : blocks_take(size);
    if (taken && !hold(taken)) {
        blocks_put_back(taken);
        taken = NULL;
    }
    if (!taken) {
        shrink_to(0); /* malloc is asked next */
        return NULL;
    }
    taken->generation = pool.generation;
    for (size_t index = first_granule(taken); index < end_granule(taken); index++) occupy(index, taken);
    pool.live += size;
    if (pool.live > pool.peak) pool.peak = pool.live;
    shrink_to(pool.peak + pool.peak / SLACK_SHARE + SLACK);
    return taken;
}

static void put_back(block *freed) {
    bool limited = is_limited(freed->size), had_much_spare = has_much_spare();
    bool inherited = freed->generation != pool.generation;
    for (size_t index = first_granule(freed); index < end_granule(freed); index++) {
        if (--pool.granules[index].tensors) continue;
        pool.spare++;
        if (inherited) give_back(index);
    }
    if (limited) shrink_to(0);
    if (!had_much_spare && has_much_spare()) pool.process_peak = pages_peak();
    pool.live -= freed->size;
    if (freed->size > pool.cleared_above && freed->size < ALWAYS_CLEARED) pool.cleared_above = freed->size;
    blocks_put_back(freed);
    if (pool.spare && !pool.sweeping) start_sweeping();
}

/* The word before a tensor's data points to its block. */
static block **header(void *data) { return (block **)data - 1; }

int pool_memalign(void **result, size_t alignment, size_t bytes) {
    if (bytes < SMALLEST || bytes > pool.memory || alignment < LINE || alignment > GRANULE)
        return posix_memalign(result, alignment, bytes);
    size_t size = (bytes + LINE - 1) / LINE * LINE + alignment;
    pthread_mutex_lock(&pool.lock);
    size_t reused_before = pool.reused;
    block *taken = take(size);
    bool needs_clearing = size > pool.cleared_above && pool.reused != reused_before;
    pthread_mutex_unlock(&pool.lock);
    if (!taken) return posix_memalign(result, alignment, bytes);
    *result = pool.base + (taken->start / alignment + 1) * alignment;
    if (needs_clearing) pages_clear(*result, bytes);
    *header(*result) = taken;
    return 0;
}

void pool_free(void *data) {
    size_t offset = (uintptr_t)data - (uintptr_t)pool.base;
    bool ours = false;
    if (offset < pool.space) {
        pthread_mutex_lock(&pool.lock);
        ours = pool.granules[offset / GRANULE].held; /* malloc may map whatever we have not */
        if (ours) put_back(*header(data));
        pthread_mutex_unlock(&pool.lock);
    }
    if (!ours) free(data);
}

void pool_expect_limit(void) {
    pthread_mutex_lock(&pool.lock);
    pool.may_be_limited = true;
    shrink_to(0);
    pthread_mutex_unlock(&pool.lock);
}

pool_usage pool_measure(void) {
    pthread_mutex_lock(&pool.lock);
    pool_usage usage = {.reused = pool.reused, .held = pool.held * GRANULE};
    pthread_mutex_unlock(&pool.lock);
    return usage;
}

static void before_fork(void) {
    pthread_mutex_lock(&pool.lock);
    shrink_to(0);
}

static void after_fork_in_parent(void) { pthread_mutex_unlock(&pool.lock); }

static void after_fork_in_child(void) {
    pool.generation++;
    pool.peak = pool.live;
    pool.reused = 0;
    pool.sweeping = false;
    pthread_mutex_unlock(&pool.lock);
}

bool pool_open(int period_ms) {
    if (pool.base) return true;
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t count = granules_below(SPACE_PER_MEMORY * memory);
    char *room = pages_find_room();
    granule *granules = calloc(count, sizeof *granules);
    if (!room || !granules || !blocks_open(count * GRANULE) ||
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)) {
        free(granules);
        return false;
    }
    pool.base = room;
    pool.space = count * GRANULE;
    pool.memory = memory;
    pool.granules = granules;
    pool.period_ms = period_ms;
    return true;
}
