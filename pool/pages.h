/* What the pool asks of the system. */
#ifndef GOPTIM_PAGES_H
#define GOPTIM_PAGES_H

#include <stdbool.h>
#include <stddef.h>

enum { GRANULE = 2 << 20 }; /* a huge page */

/* An address with nothing mapped near it, aligned to a granule, or NULL. It reserves nothing. */
char *pages_find_room(void);

/* Maps zeros at this very address, unless something is there. It asks for no huge pages, since one written byte would
 * then make a whole granule resident. */
bool pages_map(char *start, size_t bytes);

/* Makes the bytes read as zeros, without making any more of them resident. */
void pages_clear(char *start, size_t bytes);

/* Whether `ulimit -v` or `ulimit -d` is set, so that what the pool keeps could be missed. */
bool pages_are_limited(void);

/* The most bytes that the process has had resident. */
size_t pages_peak(void);

#endif
