/* Says where tensors lie. A request takes the smallest hole that fits, and freed neighbours merge. */
#ifndef GOPTIM_BLOCKS_H
#define GOPTIM_BLOCKS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct block {
    size_t start, size;
    struct block *below, *above;   /* by address */
    struct block *previous, *next; /* the other holes of its bin */
    bool is_hole;
    unsigned generation; /* of the process that allocated it */
} block;

/* The caller holds one lock around all of these. */
bool blocks_open(size_t space);
block *blocks_take(size_t size); /* NULL if no hole fits */
void blocks_put_back(block *freed);

#endif
