/* GIDs that are IP addresses. The device knows a peer by its own GID alone, which the helper finds
 * from the address and the slot in a queue pair's number. */
#include "library.h"

struct resolved_ah {
    struct resolved_ah *next;
    uint32_t slot;
    tbr_ah *own; /* NULL if nobody was found */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool is_alias(const uint8_t *gid)
{
    return gid[0] != 0xfd || gid[1] != 0x71;
}

static struct resolved_ah *find(struct ah *ah, uint32_t slot)
{
    pthread_mutex_lock(&lock);
    struct resolved_ah *found = ah->resolved;
    while (found && found->slot != slot)
        found = found->next;
    pthread_mutex_unlock(&lock);
    return found;
}

/* A datagram for nobody goes to the alias itself, and is dropped. */
tbr_ah *ah_for(struct ah *ah, uint32_t qp_number)
{
    if (!is_alias(ah->attr.dgid))
        return ah->own;
    struct resolved_ah *found = find(ah, qp_number >> TBR_SLOT_SHIFT);
    if (!found && (found = calloc(1, sizeof *found))) {
        struct tbr_ah_attr attr = ah->attr;
        found->slot = qp_number >> TBR_SLOT_SHIFT;
        if (!host_resolve(attr.dgid, qp_number))
            found->own = tbr_ah_new(((struct pd *)ah->ibv.pd)->own, &attr);
        pthread_mutex_lock(&lock);
        found->next = ah->resolved;
        ah->resolved = found;
        pthread_mutex_unlock(&lock);
    }
    return found && found->own ? found->own : ah->own;
}

void ah_forget_resolved(struct ah *ah)
{
    for (struct resolved_ah *each; (each = ah->resolved); free(each)) {
        ah->resolved = each->next;
        if (each->own)
            tbr_ah_free(each->own);
    }
}
