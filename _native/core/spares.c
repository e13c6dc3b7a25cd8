#include "spares.h"

#include <stdlib.h>

#include "util/numbers.h"

#define LEAST_KEPT (32 * KIB)
#define MOST_KEPT (4 * MIB)

struct spare {
    struct spares *home;
    struct spare *next;
    size_t capacity;
    _Alignas(16) uint8_t memory[];
};

void *spares_take(struct spares *spares, size_t nbytes)
{
    for (struct spare **place = &spares->first; *place && nbytes >= LEAST_KEPT;
         place = &(*place)->next) {
        struct spare *spare = *place;
        if (spare->capacity >= nbytes && spare->capacity - nbytes <= nbytes / 4) {
            *place = spare->next;
            spares->were_used = true;
            spares->nbytes -= spare->capacity;
            return spare->memory;
        }
    }
    struct spare *spare = malloc(sizeof *spare + nbytes);
    if (!spare)
        return NULL;
    *spare = (struct spare){.home = spares, .capacity = nbytes};
    return spare->memory;
}

void spares_give_back(void *memory)
{
    if (!memory)
        return;
    struct spare *spare = (void *)((uint8_t *)memory - offsetof(struct spare, memory));
    struct spares *spares = spare->home;
    if (spare->capacity < LEAST_KEPT || spares->nbytes + spare->capacity > MOST_KEPT) {
        free(spare);
        return;
    }
    spare->next = spares->first;
    spares->first = spare;
    spares->nbytes += spare->capacity;
}

void spares_trim(struct spares *spares)
{
    if (!spares->were_used)
        spares_free(spares);
    spares->were_used = false;
}

void spares_free(struct spares *spares)
{
    for (struct spare *spare; (spare = spares->first); free(spare))
        spares->first = spare->next;
    spares->nbytes = 0;
}
