/* The registrations of one verbs rail. Each belongs to a region or to an operation, covers nothing
 * beyond that one's memory, and ends with it. A peer may read a source; none may ever write. */
#include "verbs.h"

#ifdef HAS_VERBS_HEADERS

/* Below this, copying costs less than registering. */
#define LEAST_EXTENT (128 * KIB)
/* Large memory is pinned a window at a time. Windows overlap, so that any stripe lies in one. */
#define WINDOW (16 * MIB)

void verbs_deregister(struct registration *registration)
{
    if (registration->mr)
        library.ibv_dereg_mr(registration->mr);
    *registration = (struct registration){0};
}

static bool is_in_use(const struct verbs_rail *verbs, const struct registration *registration)
{
    if (!registration->is_source)
        return verbs->pull != NOT_PULLING && verbs->pull_target == registration;
    return registration->lent_until - verbs->consumed_by_peer - 1 <
           verbs->sent - verbs->consumed_by_peer;
}

static void fill(struct verbs_rail *verbs, struct registration *entry, const struct extent *extent,
                 uintptr_t address, bool is_source)
{
    uintptr_t start = address - (address - (uintptr_t)extent->start) % WINDOW;
    uintptr_t end =
        smaller(start + WINDOW + TBR_MAX_STRIPE, (uintptr_t)extent->start + extent->nbytes);
    verbs_deregister(entry);
    *entry = (struct registration){extent->owner, start, end, .is_source = is_source,
                                   .lent_until = verbs->consumed_by_peer};
    if (end - start <= verbs->largest_registration)
        entry->mr = library.ibv_reg_mr(verbs->domain, (void *)start, end - start,
                                       is_source ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE);
}

struct registration *verbs_register(struct verbs_rail *verbs, const struct extent *extent,
                                    const void *data, size_t nbytes, bool is_source)
{
    if (!extent->owner || extent->nbytes < LEAST_EXTENT)
        return NULL;
    struct registration *found = NULL, *stalest = NULL;
    for (unsigned at = 0; at < VERBS_REGISTRATIONS && !found; at++) {
        struct registration *entry = &verbs->registrations[at];
        if (entry->owner == extent->owner && entry->is_source == is_source &&
            entry->start <= (uintptr_t)data && (uintptr_t)data + nbytes <= entry->end)
            found = entry;
        else if (!is_in_use(verbs, entry) && (!stalest || entry->used_at < stalest->used_at))
            stalest = entry;
    }
    /* There are more entries than loans, so one is always free. */
    if (!found)
        fill(verbs, found = stalest, extent, (uintptr_t)data, is_source);
    found->used_at = ++verbs->uses;
    return found->mr ? found : NULL;
}

#endif
