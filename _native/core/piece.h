/* The runs of memory that the core and the rails hand each other. */
#ifndef TBR_PIECE_H
#define TBR_PIECE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_PIECES 33

struct piece {
    const uint8_t *data;
    size_t nbytes;
    /* The memory stays as long as the peer wants it, unless it is recalled. So a rail may pass
     * its address in place of its bytes. */
    bool lendable;
};

struct space {
    uint8_t *data; /* NULL to discard */
    size_t nbytes;
};

#endif
