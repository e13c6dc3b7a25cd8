/* The runs of memory that the core and the rails hand each other. */
#ifndef TBR_PIECE_H
#define TBR_PIECE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_PIECES 33

/* The whole of the user's memory that a run is part of. It stays until it is recalled, or until its
 * owner ends. So a rail may register it, and may pass an address in place of the bytes. */
struct extent {
    const void *owner; /* an operation or a region; NULL for the core's own memory */
    const void *start;
    size_t nbytes;
};

struct piece {
    const uint8_t *data;
    size_t nbytes;
    struct extent extent;
};

struct space {
    uint8_t *data; /* NULL to discard */
    size_t nbytes;
    struct extent extent;
};

#endif
