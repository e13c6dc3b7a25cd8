/* What memory a peer's key leads to, directly or through a gate, and whether it may use it. */
#include <stdlib.h>

#include "session.h"

/* Limits the guessing of short keys by reads. An honest peer has only late repeats refused. */
#define MOST_WRONG_KEYS 8192

struct gate {
    uint32_t domain;
    unsigned rights, wrong_keys;
    bool is_barred;
};

static struct gate *gate_of(const struct session *session, uint64_t key)
{
    return table_find(&session->gates, key >> 32);
}

static const struct region *find(const struct session *session, uint64_t key, unsigned behind_gates)
{
    const struct region *region = session->host.find_region(session->host.context, key);
    return region && (region->rights & TBR_BEHIND_GATES) == behind_gates ? region : NULL;
}

/* Finds the key's region and caches it as `recent_region`, or returns why it cannot. */
static int look_up(struct session *session, uint64_t key)
{
    if (session->recent_region && session->recent_key == key)
        return TBR_OK;
    const struct region *region = find(session, key, 0);
    struct gate *gate = region ? NULL : gate_of(session, key);
    if (gate && !gate->is_barred)
        region = find(session, (uint64_t)gate->domain << 32 | (uint32_t)key, TBR_BEHIND_GATES);
    if (gate && !region && ++gate->wrong_keys == MOST_WRONG_KEYS)
        gate_bar(session, key);
    if (!region)
        return gate ? TBR_NO_RIGHT : TBR_NO_REGION;
    session->recent_region = region;
    session->recent_key = key;
    session->recent_rights = gate ? region->rights & gate->rights : region->rights;
    return TBR_OK;
}

/* Finds `nbytes`, which begin an operation's remaining `reach`. All of that must be in range. */
int region_locate(struct session *session, uint64_t key, uint64_t offset, uint64_t nbytes,
                  uint64_t reach, unsigned right, struct placement *placement)
{
    int status = look_up(session, key);
    if (status || !(session->recent_rights & right))
        return status ? status : TBR_NO_RIGHT;
    const struct region *region = session->recent_region;
    uint64_t start = offset - region->origin;
    reach = larger(reach, nbytes);
    if (reach &&
        (offset < region->origin || start > region->nbytes || reach > region->nbytes - start))
        return TBR_OUT_OF_RANGE;
    placement->region = region;
    placement->is_watched = region->rights & TBR_BEHIND_GATES;
    if (nbytes && (region->rights & TBR_IN_PARTS))
        return parts_locate(offset, nbytes, placement);
    placement->target = nbytes ? region->memory + start : NULL;
    return TBR_OK;
}

bool write_spans_parts(struct session *session, const struct frame *frame)
{
    struct placement placement = {0};
    region_locate(session, frame->key, frame->offset, frame->length, 0, TBR_MAY_WRITE, &placement);
    return placement.is_indirect;
}

bool session_is_moving_region(const struct session *session, const struct region *region)
{
    for (unsigned at = 0; at < session->link_count; at++) {
        const struct link *link = session->links[at];
        if ((link->rx.busy && link->rx.placement.region == region) ||
            link->rx.storing_place.region == region)
            return true;
        for (unsigned piece = link->tx.first; link->tx.busy && piece < link->tx.count; piece++)
            if (link->tx.owners[piece].region == region)
                return true;
    }
    return false;
}

void session_forget_lookup(struct session *session)
{
    session->recent_region = NULL;
}

void session_forget_region(struct session *session, const struct region *region)
{
    session_forget_lookup(session);
    for (unsigned at = 0; at < session->link_count; at++) {
        struct link *link = session->links[at];
        if (link->rx.placement.region == region)
            link_rx_divert(link);
        link_tx_detach(link, NULL, region);
    }
}

/* ---- Gates ---- */

bool session_open_gate(struct session *session, uint32_t number, uint32_t domain, unsigned rights)
{
    struct gate *gate = table_find(&session->gates, number);
    if (!gate &&
        (!(gate = calloc(1, sizeof *gate)) || !table_insert(&session->gates, number, gate))) {
        free(gate);
        return false;
    }
    gate->domain = domain;
    gate->rights = rights;
    session->recent_region = NULL;
    return true;
}

bool session_gate_is_open(const struct session *session, uint32_t number)
{
    const struct gate *gate = table_find(&session->gates, number);
    return gate && !gate->is_barred;
}

void gate_bar(struct session *session, uint64_t key)
{
    struct gate *gate = gate_of(session, key);
    if (gate && !find(session, key, 0)) {
        gate->is_barred = true;
        session->recent_region = NULL;
    }
}

void session_remove_gate(struct session *session, uint32_t number)
{
    assert(session_is_quiet(session));
    free(table_remove(&session->gates, number));
    session->recent_region = NULL;
    for (unsigned at = 0; at < session->link_count; at++) {
        const struct link_rx *rx = &session->links[at]->rx;
        if (rx->placement.region && rx->frame.key >> 32 == number)
            link_rx_divert(session->links[at]);
        link_tx_detach_gate(session->links[at], number);
    }
}
