/* The registrations of one verbs rail. Each belongs to a region or to an operation, covers nothing
 * beyond that one's memory, and ends with it. A peer may read a source; none may ever write. */
#include "verbs.h"

#ifdef HAS_VERBS_HEADERS

/* Below this, copying costs less than registering. */
#define LEAST_EXTENT (128 * KIB)

_Static_assert(VERBS_REGISTRATIONS > MAX_PIECES + VERBS_CREDITS + 3, "one is always free");

static bool is_in_use(const struct verbs_rail *verbs, const struct registration *entry)
{
    if (entry->is_changing || !entry->is_source)
        return entry->is_changing || verbs->pull.target == entry;
    return entry->lent_until - verbs->consumed_by_peer - 1 < verbs->sent - verbs->consumed_by_peer;
}

static struct registration *find(struct verbs_rail *verbs, const struct extent *extent,
                                 uintptr_t address, size_t nbytes, bool is_source)
{
    for (unsigned at = 0; at < VERBS_REGISTRATIONS; at++) {
        struct registration *entry = &verbs->registrations[at];
        if (entry->owner == extent->owner && entry->is_source == is_source &&
            !entry->is_forgotten && entry->start <= address && address + nbytes <= entry->end) {
            entry->used_at = ++verbs->uses;
            return entry;
        }
    }
    return NULL;
}

/* Pinning and unpinning take milliseconds, in which the rail's other direction goes on. */
static void replace(struct verbs_rail *verbs, struct registration *entry, struct registration next)
{
    struct ibv_mr *mr = entry->mr;
    *entry = next;
    entry->is_changing = true;
    pthread_mutex_unlock(&verbs->lock);
    if (mr)
        library.ibv_dereg_mr(mr);
    mr = !next.owner
             ? NULL
             : library.ibv_reg_mr(verbs->domain, (void *)next.start, next.end - next.start,
                                  next.is_source ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE);
    os_lock(&verbs->lock);
    entry->mr = mr;
    entry->is_changing = false;
    pthread_cond_broadcast(&verbs->changed);
}

static bool is_worth_registering(const struct verbs_rail *verbs, const struct extent *extent)
{
    return extent->owner && extent->nbytes >= LEAST_EXTENT && verbs->window_bytes;
}

/* Large memory is pinned a window at a time. Windows overlap, so that any stripe lies in one. */
void verbs_register(struct verbs_rail *verbs, const struct extent *extent, const void *data,
                    size_t nbytes, bool is_source)
{
    uintptr_t address = (uintptr_t)data, first = (uintptr_t)extent->start;
    if (!is_worth_registering(verbs, extent) || find(verbs, extent, address, nbytes, is_source))
        return;
    struct registration *stalest = NULL;
    for (unsigned at = 0; at < VERBS_REGISTRATIONS; at++) {
        struct registration *entry = &verbs->registrations[at];
        if (!is_in_use(verbs, entry) && (!stalest || entry->used_at < stalest->used_at))
            stalest = entry;
    }
    uintptr_t start = address - (address - first) % verbs->window_bytes;
    uintptr_t end = smaller(start + verbs->window_bytes + TBR_MAX_STRIPE, first + extent->nbytes);
    replace(verbs, stalest,
            (struct registration){extent->owner, start, end, .is_source = is_source,
                                  .lent_until = verbs->consumed_by_peer, .used_at = ++verbs->uses});
}

struct registration *verbs_registration(struct verbs_rail *verbs, const struct extent *extent,
                                        const void *data, size_t nbytes, bool is_source)
{
    struct registration *entry = is_worth_registering(verbs, extent)
                                     ? find(verbs, extent, (uintptr_t)data, nbytes, is_source)
                                     : NULL;
    return entry && entry->mr ? entry : NULL;
}

/* An entry that is changing may still hold a forgotten registration, so each is waited for. */
void verbs_deregister_forgotten(struct verbs_rail *verbs)
{
    for (unsigned at = 0; at < VERBS_REGISTRATIONS; at++) {
        struct registration *entry = &verbs->registrations[at];
        while (entry->is_changing)
            pthread_cond_wait(&verbs->changed, &verbs->lock);
        if (entry->is_forgotten)
            replace(verbs, entry, (struct registration){.lent_until = verbs->consumed_by_peer});
    }
}

#endif
