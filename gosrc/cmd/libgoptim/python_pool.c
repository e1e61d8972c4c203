//go:build python && linux

/* malloc unmaps a large block when it is freed, so each backward pass faults its gradients in again. This pool
 * keeps the pages. It has two layers over one stretch of address space:
 *
 *   blocks    say where tensors lie. A request takes the smallest hole that fits, and freed neighbours merge.
 *   granules  say which memory the process holds. One that no tensor touches is spare.
 *
 * Spare granules go back to the system when the pool holds more than its tensors ever needed at once (plus a
 * little), when they go unused for a while, and before a fork. */
#define _GNU_SOURCE
#include "python_pool.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    SMALLEST = 32 << 10, /* malloc is quicker below this, and keeps the memory itself */
    LINE = 64,
    GRANULE = 2 << 20, /* a huge page */
    SLACK = 16 << 20,  /* what may be held beyond the peak: this, and a share of the peak */
    SLACK_SHARE = 16,
    SPACE_PER_MEMORY = 4, /* holes take address space too */
    BINS = 64,
    MOST_CANDIDATES = 64, /* bounds the search among very many holes */
};

typedef struct block {
    size_t start, size;
    struct block *below, *above;   /* by address */
    struct block *previous, *next; /* the other holes of its bin */
    bool is_hole;
    unsigned generation; /* of the process that allocated it */
} block;

typedef struct granule {
    uint8_t tensors;
    bool held;
    bool stale; /* spare since the last sweep */
} granule;

static struct {
    pthread_mutex_t lock;
    char *base;
    size_t space, memory; /* the bytes reserved, and the machine's */
    block *bins[BINS];    /* holes, by the logarithm of their size */
    granule *granules;
    size_t writable, held, spare; /* in granules */
    size_t live, peak;            /* in bytes */
    unsigned generation;          /* how many forks lie behind this process */
    int period_ms;
    bool sweeping;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int bin_of(size_t size) { return BINS - 1 - __builtin_clzll(size); }

static void add_hole(block *hole) {
    block **bin = &pool.bins[bin_of(hole->size)];
    hole->is_hole = true;
    hole->previous = NULL;
    hole->next = *bin;
    if (*bin) (*bin)->previous = hole;
    *bin = hole;
}

static void remove_hole(block *hole) {
    hole->is_hole = false;
    if (hole->next) hole->next->previous = hole->previous;
    if (hole->previous)
        hole->previous->next = hole->next;
    else
        pool.bins[bin_of(hole->size)] = hole->next;
}

static block *smallest_hole(size_t size) {
    block *best = NULL;
    for (int bin = bin_of(size); bin < BINS && !best; bin++) {
        block *hole = pool.bins[bin];
        for (int seen = 0; hole && seen < MOST_CANDIDATES; hole = hole->next, seen++)
            if (hole->size >= size && (!best || hole->size < best->size)) best = hole;
    }
    return best;
}

/* Makes a hole of what a block has beyond `size`. */
static bool split(block *whole, size_t size) {
    if (whole->size == size) return true;
    block *rest = malloc(sizeof *rest);
    if (!rest) return false;
    *rest = (block){.start = whole->start + size, .size = whole->size - size, .below = whole, .above = whole->above};
    if (rest->above) rest->above->below = rest;
    whole->above = rest;
    whole->size = size;
    add_hole(rest);
    return true;
}

static void absorb_above(block *lower) {
    block *upper = lower->above;
    lower->size += upper->size;
    lower->above = upper->above;
    if (lower->above) lower->above->below = lower;
    free(upper);
}

static void make_hole(block *freed) {
    if (freed->above && freed->above->is_hole) {
        remove_hole(freed->above);
        absorb_above(freed);
    }
    if (freed->below && freed->below->is_hole) {
        freed = freed->below;
        remove_hole(freed);
        absorb_above(freed);
    }
    add_hole(freed);
}

static size_t first_granule(const block *b) { return b->start / GRANULE; }

static size_t granules_below(size_t offset) { return (offset + GRANULE - 1) / GRANULE; }

static size_t end_granule(const block *b) { return granules_below(b->start + b->size); }

static bool is_spare(size_t index) { return pool.granules[index].held && !pool.granules[index].tensors; }

static void give_back(size_t index) {
    madvise(pool.base + index * GRANULE, GRANULE, MADV_DONTNEED);
    pool.granules[index] = (granule){0};
    pool.held--;
    pool.spare--;
}

/* From the top down: in a loop, the granule that has waited longest is the next one needed. */
static void shrink_to(size_t bytes) {
    for (size_t index = pool.writable; pool.spare && pool.held * GRANULE > bytes;)
        if (is_spare(--index)) give_back(index);
}

static void *sweep_while_any_is_spare(void *unused) {
    for (bool again = true; again;) {
        poll(NULL, 0, pool.period_ms);
        pthread_mutex_lock(&pool.lock);
        for (size_t index = 0; index < pool.writable; index++) {
            if (!is_spare(index)) continue;
            if (pool.granules[index].stale)
                give_back(index);
            else
                pool.granules[index].stale = true;
        }
        if (pool.peak > pool.held * GRANULE) pool.peak = pool.held * GRANULE;
        again = pool.sweeping = pool.spare > 0;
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

static bool make_writable(size_t granules) {
    if (granules <= pool.writable) return true;
    if (mprotect(pool.base + pool.writable * GRANULE, (granules - pool.writable) * GRANULE, PROT_READ | PROT_WRITE))
        return false;
    pool.writable = granules;
    return true;
}

static block *take(size_t size) {
    block *taken = smallest_hole(size);
    if (!taken || !make_writable(granules_below(taken->start + size))) return NULL;
    remove_hole(taken);
    if (!split(taken, size)) {
        add_hole(taken);
        return NULL;
    }
    taken->generation = pool.generation;
    for (size_t index = first_granule(taken); index < end_granule(taken); index++) {
        granule *g = &pool.granules[index];
        pool.spare -= is_spare(index);
        pool.held += !g->held;
        *g = (granule){.tensors = g->tensors + 1, .held = true};
    }
    pool.live += size;
    if (pool.live > pool.peak) pool.peak = pool.live;
    shrink_to(pool.peak + pool.peak / SLACK_SHARE + SLACK);
    return taken;
}

static void put_back(block *freed) {
    bool inherited = freed->generation != pool.generation;
    for (size_t index = first_granule(freed); index < end_granule(freed); index++) {
        if (--pool.granules[index].tensors) continue;
        pool.spare++;
        if (inherited) give_back(index);
    }
    pool.live -= freed->size;
    make_hole(freed);
    if (pool.spare && !pool.sweeping) start_sweeping();
}

/* The word before a tensor's data points to its block. */
static block **header(void *data) { return (block **)data - 1; }

int pool_memalign(void **result, size_t alignment, size_t bytes) {
    if (bytes < SMALLEST || bytes > pool.memory || alignment < LINE || alignment > GRANULE)
        return posix_memalign(result, alignment, bytes);
    pthread_mutex_lock(&pool.lock);
    block *taken = take((bytes + LINE - 1) / LINE * LINE + alignment);
    pthread_mutex_unlock(&pool.lock);
    if (!taken) return posix_memalign(result, alignment, bytes);
    *result = pool.base + (taken->start / alignment + 1) * alignment;
    *header(*result) = taken;
    return 0;
}

void pool_free(void *data) {
    if ((uintptr_t)data - (uintptr_t)pool.base >= pool.space) {
        free(data);
        return;
    }
    pthread_mutex_lock(&pool.lock);
    put_back(*header(data));
    pthread_mutex_unlock(&pool.lock);
}

static void before_fork(void) {
    pthread_mutex_lock(&pool.lock);
    shrink_to(0);
}

static void after_fork_in_parent(void) { pthread_mutex_unlock(&pool.lock); }

static void after_fork_in_child(void) {
    pool.generation++;
    pool.peak = pool.live;
    pool.sweeping = false;
    pthread_mutex_unlock(&pool.lock);
}

bool pool_open(int period_ms) {
    if (pool.base) return true;
    size_t memory = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    size_t count = granules_below(SPACE_PER_MEMORY * memory);
    size_t mapped = (count + 1) * GRANULE; /* one more, to align them */
    char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return false;
    granule *granules = calloc(count, sizeof *granules);
    block *everything = calloc(1, sizeof *everything);
    if (!granules || !everything || pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child)) {
        free(granules);
        free(everything);
        munmap(mapping, mapped);
        return false;
    }
    madvise(mapping, mapped, MADV_HUGEPAGE); /* a hint, which the system may not take */
    pool.base = (char *)(granules_below((uintptr_t)mapping) * GRANULE);
    pool.space = everything->size = count * GRANULE;
    pool.memory = memory;
    pool.granules = granules;
    pool.period_ms = period_ms;
    add_hole(everything);
    return true;
}
