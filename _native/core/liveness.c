/* Timers: noticing links that stall and peers that vanish.
 *
 * A link whose oldest stripe is overdue is stalled. If a better link exists it takes the stripes
 * over, which is always safe, so a wrong guess costs only bandwidth. The stalled link stays open,
 * and is trusted again when a ping has made the whole round trip. */
#include "session.h"

#define BUSY_TICK (4 * MILLISECOND)
#define LEAST_PATIENCE (25 * MILLISECOND)
#define TAIL_PATIENCE (12 * MILLISECOND)
#define SILENT_AFTER (750 * MILLISECOND)
#define LINGER (500 * MILLISECOND)
#define EVENT_INTERVAL (40 * MILLISECOND)
#define SPARES_LIFE SECOND
#define EARLY_PROBES 6
#define LATE_PROBES 3
/* What depends on the peer's timeout grows no further beyond this one. */
#define USUAL_TIMEOUT (10 * SECOND)
#define FUTILE_TRIPS 5
#define FUTILE_SPACING (250 * MILLISECOND)

static uint64_t heartbeat(const struct session *session)
{
    return clamp(session->timeout / 16, BUSY_TICK, 500 * MILLISECOND);
}

uint64_t session_deadline(const struct session *session)
{
    return session->deadline;
}

void liveness_expect_answer(struct session *session)
{
    session->deadline = smaller(session->deadline, session->now + BUSY_TICK);
}

/* Ends a session whose round trips succeed while its oldest stripe never does. Where small frames
 * pass and full ones vanish, rails keep coming up, so the peer is never silent for long. */
void liveness_note_round_trip(struct session *session)
{
    if (session->futile.sequence != session->oldest_sequence ||
        session->oldest_sequence == session->next_sequence) {
        session->futile.sequence = session->oldest_sequence;
        session->futile.count = 0;
    } else if (session->now - session->futile.last_at >= FUTILE_SPACING) {
        if (!session->futile.count++)
            session->futile.first_at = session->now;
        session->futile.last_at = session->now;
    }
    if (session->futile.count >= FUTILE_TRIPS &&
        session->now - session->futile.first_at > smaller(session->timeout, USUAL_TIMEOUT))
        session_fail(session, TBR_NO_PROGRESS);
}

void liveness_answered(struct link *link)
{
    link->answered_at = link->session->now;
    link->session->has_event |= link->silent;
    link->silent = false;
}

void liveness_take_pong(struct link *link, const struct frame *frame)
{
    struct session *session = link->session;
    uint64_t pinged_at = frame->offset;
    if (pinged_at > link->pinged_at)
        return;
    liveness_answered(link);
    liveness_note_round_trip(session);
    link->ping_awaited_since = 0;
    if (link->stalled && pinged_at >= link->stalled_at) {
        link->delay = smaller(2 * link->delay + TAIL_PATIENCE, session->now - pinged_at);
        link->stalled = false;
        links_rank(session);
        liveness_expect_answer(session);
    } else if (!link->stalled) {
        session->measured |= !link->rtt;
        pacing_round_trip(link, session->now - pinged_at);
    }
    for (enum direction direction = PUSH; direction < DIRECTIONS; direction++)
        stripes_lost_before(link, direction, frame->sequence + 1);
}

static uint64_t oldest_since(const struct list *stripes)
{
    const struct stripe *stripe = LIST_FIRST(stripes, struct stripe, node);
    return stripe ? stripe->since : NEVER;
}

/* How long until a stripe is overdue. Less if an idle link would have finished it by now. */
static uint64_t patience(const struct link *link, enum direction direction)
{
    const struct session *session = link->session;
    uint64_t limit = LEAST_PATIENCE + 3 * larger(link->delay, link->rtt);
    for (unsigned at = 0; at < session->link_count; at++) {
        const struct link *other = session->links[at];
        const struct flow *flow = &other->flows[direction];
        if (other != link && link_is_usable(other) && !flow->bytes && flow->rate > 0) {
            uint64_t takes = pacing_finish_ns(other, direction, link->flows[direction].bytes);
            limit = smaller(limit, TAIL_PATIENCE + 3 * takes);
        }
    }
    return limit;
}

static bool is_overdue(const struct link *link, enum direction direction, uint64_t since)
{
    return since != NEVER && link->session->now - since > patience(link, direction);
}

static void watch_for_stall(struct link *link)
{
    struct session *session = link->session;
    bool stalls = is_overdue(link, PUSH, oldest_since(&link->queued)) ||
                  (link->ping_awaited_since && session->now - link->ping_awaited_since >
                                                   4 * (LEAST_PATIENCE + link->delay + link->rtt));
    uint64_t since[DIRECTIONS];
    for (enum direction direction = PUSH; direction < DIRECTIONS; direction++) {
        since[direction] = oldest_since(&link->flows[direction].in_flight);
        stalls |= is_overdue(link, direction, since[direction]);
    }
    if (!stalls)
        return;
    link->stalled = link->ping_due = true;
    link->stalled_at = session->now;
    links_rank(session);
    for (enum direction direction = PUSH; direction < DIRECTIONS; direction++)
        if (since[direction] != NEVER && !link_is_usable(link))
            pacing_wasted(link, direction, session->now - since[direction]);
}

/* Writing to a DMA ring that nobody has open can hang its cable, so it gets only a few probes. If
 * the session has nothing better, some more follow, ever more rarely, until the peer is lost. */
static bool may_probe_ring(const struct link *link)
{
    const struct session *session = link->session;
    if (link->probes < EARLY_PROBES)
        return session->now - link->pinged_at > BUSY_TICK << (link->probes + link->probes / 2);
    uint64_t period = smaller(session->timeout, USUAL_TIMEOUT) / LATE_PROBES + 1;
    return link_is_usable(link) && link->pinged_at > session->heard_at &&
           session->now - link->pinged_at >= (session->now - session->heard_at) / 4 &&
           (session->now - session->heard_at) / period >
               (link->pinged_at - session->heard_at) / period;
}

static void nurse_stalled(struct link *link)
{
    struct session *session = link->session;
    uint64_t stalled_for = session->now - link->stalled_at;
    if (!link_is_usable(link))
        stripes_evacuate(link);
    uint64_t pause = clamp(stalled_for / 2, BUSY_TICK, heartbeat(session));
    if (link->traits.lossy ? may_probe_ring(link) : session->now - link->pinged_at > pause)
        link->ping_due = true;
    if (!link->silent &&
        smaller(stalled_for, session->now - link->answered_at) > SILENT_AFTER + 4 * link->delay)
        link->silent = session->has_event = true;
}

/* Returns how long the link can go without another look. */
static uint64_t tick_link(struct link *link)
{
    struct session *session = link->session;
    if (link->parting) {
        if (session->now - link->parted_at > LINGER)
            link_fail(link, 0);
        return LINGER / 4;
    }
    link->acks_due = link->acks.count != 0;
    pacing_survey(link);
    if (!link->stalled)
        watch_for_stall(link);
    if (link->stalled) {
        nurse_stalled(link);
        return larger((session->now - link->stalled_at) / 4, BUSY_TICK);
    }
    if (session->now - larger(link->answered_at, link->pinged_at) >= heartbeat(session) / 2)
        link->ping_due = true;
    if (link->flows[PUSH].bytes || link->flows[PULL].bytes)
        return BUSY_TICK;
    return link->ping_awaited_since ? LEAST_PATIENCE : NEVER;
}

static void judge_peer(struct session *session)
{
    /* The silence began at the first ping that went unanswered, up to a heartbeat later. */
    if (session->now - session->heard_at > session->timeout + heartbeat(session))
        session_fail(session, TBR_PEER_LOST);
    else if (session->closing && session->peer_is_closing && session->open_offers &&
             !list_empty(&session->live) && session->oldest_sequence == session->next_sequence &&
             session->now - session->progress_at > session->timeout)
        session_fail(session, TBR_DEADLOCK);
}

void session_tick(struct session *session, uint64_t now)
{
    session_enter(session, now);
    /* If this process itself was stopped, the answers may be waiting unread. */
    uint64_t late = session->now - smaller(session->deadline, session->now);
    session->excused = late > LEAST_PATIENCE && !session->excused;
    if (session->excused) {
        session->heard_at = smaller(session->heard_at + late, session->now);
        session->progress_at = smaller(session->progress_at + late, session->now);
        session->deadline = session->now + BUSY_TICK;
        return;
    }
    if (session->now - session->trimmed_at >= SPARES_LIFE) {
        session->trimmed_at = session->now;
        spares_trim(&session->spares);
    }
    stripes_watch_held(session);
    uint64_t pause = list_empty(&session->held_by_peer) ? heartbeat(session) : BUSY_TICK;
    for (unsigned at = 0; at < session->link_count; at++)
        pause = smaller(pause, tick_link(session->links[at]));
    if (session->measured && session->now - session->event_at >= EVENT_INTERVAL) {
        session->measured = false;
        session->has_event = true;
        session->event_at = session->now;
    }
    if (session->measured)
        pause = smaller(pause, EVENT_INTERVAL);
    judge_peer(session);
    session->deadline = session->finished && !session->link_count ? NEVER : session->now + pause;
    session_advance(session);
}
