/* Private memory for payloads that cannot go to their place yet. malloc would give large blocks
 * back to the kernel and fault them in again, which costs more than the copy through them. */
#ifndef TBR_SPARES_H
#define TBR_SPARES_H

#include <stdbool.h>
#include <stddef.h>

struct spares {
    struct spare *first;
    size_t nbytes;
    bool were_used;
};

/* Returns a block of at least this size, or NULL if memory ran out. */
void *spares_take(struct spares *spares, size_t nbytes);
/* Returns a block, which may be NULL, to the spares that it came from. */
void spares_give_back(void *memory);
/* Frees them, unless any was taken since the last call. */
void spares_trim(struct spares *spares);
void spares_free(struct spares *spares);

#endif
