/* Drives the pool without torch or Python, so that it can run under the sanitizers. It links a stand-in libc10. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "imports.h"
#include "pages.h"
#include "pool.h"

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { MIB = 1 << 20, SLOTS = 40, TURNS = 800, THREADS = 3 };

char *c10_allocate(size_t alignment, size_t bytes);
void c10_free(char *data);

static bool holds_only(const char *data, size_t bytes, char value) {
    return data[0] == value && !memcmp(data, data + 1, bytes - 1);
}

static char *filled(size_t bytes, char value) { return memset(c10_allocate(64, bytes), value, bytes); }

static void *churn(void *seed_as_pointer) {
    unsigned seed = (unsigned)(uintptr_t)seed_as_pointer;
    char *data[SLOTS] = {0};
    size_t sizes[SLOTS] = {0};
    for (int turn = 0; turn < TURNS + SLOTS; turn++) {
        int slot = turn < TURNS ? rand_r(&seed) % SLOTS : turn - TURNS;
        if (data[slot]) {
            CHECK(holds_only(data[slot], sizes[slot], (char)(slot + 1)));
            c10_free(data[slot]);
            data[slot] = NULL;
        } else if (turn < TURNS) {
            size_t alignment = (size_t)64 << (rand_r(&seed) % 4 * 5), most = (size_t)16384 << rand_r(&seed) % 9;
            sizes[slot] = 1 + (size_t)rand_r(&seed) % most;
            data[slot] = c10_allocate(alignment, sizes[slot]);
            CHECK((uintptr_t)data[slot] % alignment == 0);
            memset(data[slot], slot + 1, sizes[slot]);
        }
    }
    return NULL;
}

static void tensors_keep_their_values_across_threads_and_forks(void) {
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(&threads[i], NULL, churn, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    char *inherited = filled(5 * MIB, 1);
    int status;
    if (!fork()) {
        CHECK(pool_measure().held <= 8 * MIB && holds_only(inherited, 5 * MIB, 1));
        c10_free(inherited);
        _exit(pool_measure().held != 0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    c10_free(inherited);
}

static void a_large_block_holds_zeros_and_spares_its_neighbours(void) {
    c10_free(filled(40 * MIB, 1));
    for (size_t odd = 0; odd < 9000; odd += 2999) {
        size_t reused = pool_measure().reused, bytes = 32 * MIB + odd;
        char *below = filled(40000 + odd, 2), *large = c10_allocate(64, bytes), *above = filled(40000, 3);
        CHECK(pool_measure().reused > reused + bytes);
        c10_free(memset(large, 4, bytes));
        large = c10_allocate(64, bytes);
        CHECK(holds_only(large, bytes, 0) && holds_only(below, 40000 + odd, 2) && holds_only(above, 40000, 3));
        c10_free(memset(large, 5, bytes));
        c10_free(below);
        c10_free(above);
    }
}

static size_t resident_pages(char *start, size_t bytes) {
    static unsigned char resident[8 * MIB / 4096];
    size_t count = 0;
    CHECK(!mincore(start, bytes, resident));
    for (size_t page = 0; page < bytes / (size_t)getpagesize(); page++) count += resident[page] & 1;
    return count;
}

static void clearing_makes_nothing_resident(void) {
    char *room = pages_find_room();
    CHECK(room && pages_map(room, 8 * MIB) && !pages_map(room + GRANULE, GRANULE));
    madvise(room, 8 * MIB, MADV_NOHUGEPAGE);
    for (size_t at = 0; at < 8 * MIB; at += MIB) room[at + 7] = 1;
    pages_clear(room, 8 * MIB);
    CHECK(resident_pages(room, 8 * MIB) <= 8 && holds_only(room, 8 * MIB, 0));
    CHECK(!munmap(room, 8 * MIB));
}

static void another_mapping_in_the_way_is_left_alone(void) {
    pool_expect_limit();
    char *first = filled(MIB, 1), *next = first + (-(uintptr_t)first % GRANULE);
    CHECK(pool_measure().held == GRANULE && pages_map(next, GRANULE));
    memset(next, 2, GRANULE);
    c10_free(filled(8 * MIB, 3));
    CHECK(holds_only(next, GRANULE, 2) && !munmap(next, GRANULE));
    c10_free(first);
}

static void nothing_is_kept_under_a_limit(int resource) {
    char *older = filled(8 * MIB, 1);
    struct rlimit before, limit;
    CHECK(!getrlimit(resource, &before) && pool_measure().held >= 8 * MIB);
    limit = (struct rlimit){(rlim_t)1 << 60, before.rlim_max};
    CHECK(!setrlimit(resource, &limit));
    c10_free(older);
    c10_free(filled(8 * MIB, 1));
    CHECK(pool_measure().held == 0);
    CHECK(!setrlimit(resource, &before));
}

int main(void) {
    char *older = filled(MIB, 1);
    CHECK(put_pool_under_torch(60000) == NULL);
    c10_free(older);
    a_large_block_holds_zeros_and_spares_its_neighbours();
    tensors_keep_their_values_across_threads_and_forks();
    clearing_makes_nothing_resident();
    another_mapping_in_the_way_is_left_alone();
    nothing_is_kept_under_a_limit(RLIMIT_AS);
    nothing_is_kept_under_a_limit(RLIMIT_DATA);
    puts("passed");
    return 0;
}
