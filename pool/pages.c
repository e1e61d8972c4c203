#define _GNU_SOURCE
#include "pages.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    SMALLEST_PAGE = 4096,
    NO_REPLACE = 0x100000, /* MAP_FIXED_NOREPLACE, which old headers lack. To an old system the address is a hint. */
};

/* Linux maps from the top of the address space down, or from much lower up, so it is the last to come here. */
static const uintptr_t LOWEST_ROOM = (uintptr_t)3 << 44, ROOM_SPREAD = (uintptr_t)1 << 43;

char *pages_find_room(void) {
    uintptr_t random = (uintptr_t)&LOWEST_ROOM / SMALLEST_PAGE; /* as random as this library's own place */
    for (int attempt = 0; attempt < 8; attempt++) {
        char *room = (char *)(LOWEST_ROOM + (random * GRANULE + attempt * (ROOM_SPREAD / 8)) % ROOM_SPREAD);
        if (pages_map(room, GRANULE) && !munmap(room, GRANULE)) return room;
    }
    return NULL;
}

bool pages_map(char *start, size_t bytes) {
    void *mapped = mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | NO_REPLACE, -1, 0);
    if (mapped != start && mapped != MAP_FAILED) munmap(mapped, bytes);
    return mapped == start;
}

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* Of whole pages, a granule's worth at most. */
static bool is_resident(char *start, size_t bytes) {
    unsigned char resident[GRANULE / SMALLEST_PAGE], all = 1;
    if (mincore(start, bytes, resident)) return false;
    for (size_t page = 0, pages = bytes / page_size(); page < pages; page++) all &= resident[page];
    return all;
}

static bool is_zero(const char *page) {
    static const char zeros[SMALLEST_PAGE];
    return !memcmp(page, zeros, SMALLEST_PAGE);
}

/* Stores that pass the caches by read nothing first, which makes them twice as quick on a block this large. */
static void write_zeros(char *start, char *end) {
#ifdef __SSE2__
    for (__m128i *line = (__m128i *)start; line < (__m128i *)end; line += 4)
        for (int part = 0; part < 4; part++) _mm_stream_si128(line + part, _mm_setzero_si128());
    _mm_sfence();
#else
    memset(start, 0, (size_t)(end - start));
#endif
}

/* A page that was only read is the system's shared page of zeros, and writing it would take memory. */
static void overwrite(char *start, size_t bytes) {
    char *end = start + bytes;
    while (start < end && is_zero(start)) start += SMALLEST_PAGE;
    write_zeros(start, end);
}

void pages_clear(char *start, size_t bytes) {
    char *end = start + bytes;
    size_t head = -(uintptr_t)start % page_size(), tail = (uintptr_t)end % page_size();
    if (head + tail >= bytes) {
        memset(start, 0, bytes);
        return;
    }
    memset(start, 0, head);
    memset(end - tail, 0, tail);
    for (start += head, end -= tail; start < end; start += bytes) {
        bytes = GRANULE - (uintptr_t)start % GRANULE;
        if (bytes > (size_t)(end - start)) bytes = (size_t)(end - start);
        /* The advice fails on locked memory. */
        if (is_resident(start, bytes) || madvise(start, bytes, MADV_DONTNEED)) overwrite(start, bytes);
    }
}

static bool is_limited(int resource) {
    struct rlimit limit;
    return getrlimit(resource, &limit) || limit.rlim_cur != RLIM_INFINITY;
}

bool pages_are_limited(void) { return is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA); }

size_t pages_peak(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : (size_t)usage.ru_maxrss << 10;
}
