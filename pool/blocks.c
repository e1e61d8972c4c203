#include "blocks.h"

#include <stdlib.h>

enum {
    BINS = 64,
    MOST_CANDIDATES = 64, /* bounds the search among very many holes */
};

static block *bins[BINS]; /* holes, by the logarithm of their size */

static int bin_of(size_t size) { return BINS - 1 - __builtin_clzll(size); }

static void add_hole(block *hole) {
    block **bin = &bins[bin_of(hole->size)];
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
        bins[bin_of(hole->size)] = hole->next;
}

static block *smallest_hole(size_t size) {
    block *best = NULL;
    for (int bin = bin_of(size); bin < BINS && !best; bin++) {
        block *hole = bins[bin];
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

void blocks_put_back(block *freed) {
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

block *blocks_take(size_t size) {
    block *taken = smallest_hole(size);
    if (!taken) return NULL;
    remove_hole(taken);
    if (split(taken, size)) return taken;
    add_hole(taken);
    return NULL;
}

bool blocks_open(size_t space) {
    block *everything = calloc(1, sizeof *everything);
    if (!everything) return false;
    everything->size = space;
    add_hole(everything);
    return true;
}
