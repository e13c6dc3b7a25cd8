/* The life of a link: joining a session, its standing there, and leaving. */
#include <stdlib.h>

#include "session.h"

static enum standing standing_of(const struct link *link)
{
    if (link->failed || link->parting)
        return GONE;
    return link->stalled ? STALLED : link->window_bytes ? IN_PLAN : IN_RESERVE;
}

void links_rank(struct session *session)
{
    session->best_standing = GONE;
    for (unsigned at = 0; at < session->link_count; at++) {
        struct link *link = session->links[at];
        link->standing = standing_of(link);
        if (link->standing < session->best_standing)
            session->best_standing = link->standing;
    }
}

bool link_is_usable(const struct link *link)
{
    return link->standing == link->session->best_standing && link->standing != GONE;
}

struct link *link_new(struct session *session, const struct link_traits *traits, uint64_t now)
{
    struct link *link = session->link_count < TBR_MAX_RAILS ? calloc(1, sizeof *link) : NULL;
    if (!link)
        return NULL;
    if (!link_tx_init(&link->tx) || !link_rx_init(&link->rx)) {
        free(link->tx.buffer);
        free(link);
        return NULL;
    }
    session_enter(session, now);
    link->session = session;
    assert(!(traits->lossy && traits->least_row_bytes));
    link->traits = *traits;
    link->answered_at = session->heard_at = session->now;
    link->ping_due = true;
    list_init(&link->queued);
    list_init(&link->flows[PUSH].in_flight);
    list_init(&link->flows[PULL].in_flight);
    session->links[session->link_count++] = link;
    link_plan(link, 16 * LEAST_SHARE, 64 * LEAST_SHARE);
    stripes_reassign(session);
    liveness_note_round_trip(session); /* its handshake */
    liveness_expect_answer(session);
    session_advance(session);
    return link;
}

void link_free(struct link *link, uint64_t now)
{
    assert(!link->tx.busy && !link->rx.busy);
    struct session *session = link->session;
    session_enter(session, now);
    link_fail(link, 0);
    link_rx_divert(link);
    stripes_evacuate(link);
    assert(!link->flows[PUSH].bytes && !link->flows[PULL].bytes && !link->queued_count &&
           !link->ring_load);
    link_tx_destroy(link);
    unsigned at = 0;
    while (session->links[at] != link)
        at++;
    session->links[at] = session->links[--session->link_count];
    link_drop_answers(link);
    free(link->rx.rows);
    free(link->rx.stage);
    free(link->rx.buffer);
    free(link->acks.entries);
    free(link->answers.entries);
    free(link);
    session->has_event = true;
    /* Our last stripe needs no answer from a peer that has closed and gone. */
    if (!session->link_count && session->peer_closed && session->close_sent)
        session_fail(session, TBR_CLOSED);
    session_advance(session);
}

void link_plan(struct link *link, uint64_t stripe_bytes, uint64_t window_bytes)
{
    /* One damaged byte costs a whole stripe. */
    uint64_t largest = link->traits.lossy ? 16 * LEAST_SHARE : TBR_MAX_STRIPE;
    largest = smaller(largest, pacing_ring_bytes(link) / 4);
    link->stripe_bytes = clamp(stripe_bytes, LEAST_SHARE / 4, largest);
    link->window_bytes = window_bytes;
    links_rank(link->session);
    session_advance(link->session);
}

void link_fail(struct link *link, int error)
{
    if (!link->failed && !link->parting)
        link->stats.error = error;
    link->failed = true;
    links_rank(link->session);
}

/* What a goodbye means to the end that gets it. */
static const int end_statuses[BYE_REASONS] = {
    [BYE_CLOSED] = TBR_CLOSED,     [BYE_ABORTED] = TBR_PEER_ABORTED,
    [BYE_LOST] = TBR_PEER_LOST,    [BYE_NO_PROGRESS] = TBR_NO_PROGRESS,
    [BYE_DEADLOCK] = TBR_DEADLOCK,
};

enum bye_reason bye_reason_of(int end_status)
{
    for (enum bye_reason reason = BYE_CLOSED; reason < BYE_REASONS; reason++)
        if (end_statuses[reason] == end_status)
            return reason;
    return BYE_ABORTED;
}

/* Starts the link's leaving: it then sends only its goodbye, and listens only for the peer's. */
void link_part(struct link *link, enum bye_reason reason)
{
    if (link->parting)
        return;
    link->parting = link->bye_due = true;
    link->removed = reason == BYE_RAIL;
    link->bye_reason = reason;
    link->parted_at = link->session->now;
    links_rank(link->session);
    stripes_evacuate(link);
    liveness_expect_answer(link->session);
}

void link_leave(struct link *link, uint64_t now)
{
    session_enter(link->session, now);
    link_part(link, BYE_RAIL);
}

void link_take_bye(struct link *link, const struct frame *frame)
{
    link->bye_received = true;
    if (frame->status == BYE_RAIL)
        link_part(link, BYE_RAIL);
    else
        session_fail(link->session,
                     end_statuses[frame->status < BYE_REASONS ? frame->status : BYE_ABORTED]);
}

bool link_is_done(const struct link *link)
{
    return link->failed ||
           (link->parting && link->bye_received && !link->bye_due && !link->tx.nbytes);
}

void link_stats(const struct link *link, struct tbr_rail_stats *stats)
{
    const struct flow *push = &link->flows[PUSH], *pull = &link->flows[PULL];
    *stats = link->stats;
    stats->state = link->removed            ? TBR_RAIL_REMOVED
                   : link->standing == GONE ? TBR_RAIL_BROKEN
                   : link->silent           ? TBR_RAIL_SILENT
                                            : TBR_RAIL_UP;
    double rate = push->delivered_at >= pull->delivered_at ? push->rate : pull->rate;
    stats->rate = (uint64_t)(rate * (double)SECOND);
    stats->rtt_ns = link->rtt;
}

uint64_t link_stripes_served(const struct link *link)
{
    return link->stripes_served;
}
