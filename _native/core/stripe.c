/* Our stripes in flight: which link has each, what the peer answered, and sending them again. */
#include "session.h"

/* Bulk leaves part of the window to small operations. */
bool stripes_have_room(const struct session *session, bool for_bulk)
{
    uint64_t limit = for_bulk ? STRIPE_WINDOW - STRIPE_WINDOW / 8 : STRIPE_WINDOW;
    return session->next_sequence - session->oldest_sequence < limit;
}

/* Whether there is room for this many stripes, and the peer could hold them all. */
bool stripes_may_chain(const struct session *session, uint64_t count, uint64_t nbytes)
{
    /* A compare-and-swap's payload is longer than its operation. */
    uint64_t most_held = count * sizeof(struct frame) + larger(nbytes, 2 * sizeof(uint64_t));
    return session->next_sequence - session->oldest_sequence + count <= STRIPE_WINDOW &&
           session->holdable_bytes + most_held <= HELD_BYTES;
}

struct stripe *stripe_find(struct session *session, uint64_t sequence)
{
    struct stripe *stripe = &session->stripes[sequence % STRIPE_WINDOW];
    return sequence && stripe->frame.sequence == sequence ? stripe : NULL;
}

struct stripe *stripe_new(struct session *session, struct op *op, enum frame_type type)
{
    assert(stripes_have_room(session, false));
    assert(!session->stripes[session->next_sequence % STRIPE_WINDOW].frame.sequence);
    uint64_t sequence = session->next_sequence++;
    struct stripe *stripe = &session->stripes[sequence % STRIPE_WINDOW];
    *stripe = (struct stripe){
        .frame = {.type = (uint8_t)type, .sequence = sequence}, .op = op, .is_small = true};
    list_init(&stripe->node);
    if (op)
        op->unsettled++;
    liveness_expect_answer(session);
    return stripe;
}

/* The stripe that this one follows, or NULL once that is settled. */
static struct stripe *predecessor_of(struct session *session, const struct stripe *stripe)
{
    const struct frame *frame = &stripe->frame;
    return frame->after ? stripe_find(session, frame->sequence - frame->after) : NULL;
}

enum direction stripe_direction(const struct stripe *stripe)
{
    return stripe->frame.type == FRAME_READ ? PULL : PUSH;
}

uint64_t stripe_cost(const struct stripe *stripe)
{
    return stripe->nbytes + sizeof(struct frame) + stripe->row_count * sizeof *stripe->rows;
}

void stripe_assign(struct stripe *stripe, struct link *link)
{
    assert(!stripe->link && list_empty(&stripe->node) && link->standing != GONE);
    struct flow *flow = &link->flows[stripe_direction(stripe)];
    stripe->link = link;
    stripe->since = link->session->now;
    stripe->position = 0;
    stripe->is_due = false;
    stripe->led_the_way = !link->flows[PUSH].bytes && !link->flows[PULL].bytes;
    flow->bytes += stripe_cost(stripe);
    flow->small_bytes += stripe->is_small ? stripe_cost(stripe) : 0;
    list_append(&link->queued, &stripe->node);
    link->queued_count++;
    link->queued_bytes += stripe->nbytes;
}

static void unassign(struct stripe *stripe)
{
    struct link *link = stripe->link;
    list_remove(&stripe->node);
    if (!link)
        return;
    struct flow *flow = &link->flows[stripe_direction(stripe)];
    assert(flow->bytes >= stripe_cost(stripe) && flow->small_bytes <= flow->bytes);
    flow->bytes -= stripe_cost(stripe);
    flow->small_bytes -= stripe->is_small ? stripe_cost(stripe) : 0;
    if (!stripe->position) {
        link->queued_count--;
        link->queued_bytes -= stripe->nbytes;
    } else {
        link->ring_load -= pacing_ring_frames(link, stripe_cost(stripe));
    }
    stripe->link = NULL;
}

/* Queues the stripe behind the one that it must follow, or else where it arrives soonest. */
void stripe_dispatch(struct session *session, struct stripe *stripe)
{
    struct stripe *after = predecessor_of(session, stripe);
    struct link *link = after ? after->link : NULL;
    if (!link || !link_is_usable(link))
        link = pacing_quickest(session, stripe_direction(stripe), stripe->nbytes, false);
    if (link)
        stripe_assign(stripe, link);
    else
        list_append(&session->unassigned, &stripe->node);
}

static void resend(struct session *session, struct stripe *stripe)
{
    if (stripe->link && stripe->position)
        stripe->link->stats.retransmits++;
    if (stripe->position) {
        stripe->frame.attempt++;
        stripe->was_resent = true;
    }
    unassign(stripe);
    stripe->position = 0;
    stripe_dispatch(session, stripe);
}

static void settle_one(struct session *session, struct stripe *stripe, int status, uint64_t value)
{
    assert(stripe == stripe_find(session, stripe->frame.sequence));
    struct frame frame = stripe->frame;
    if (stripe->writer)
        link_rx_divert(stripe->writer);
    unassign(stripe);
    stripe->frame.sequence = 0;
    session->holdable_bytes -= frame.after ? frame_held_bytes(&frame) : 0;
    while (session->oldest_sequence != session->next_sequence &&
           !stripe_find(session, session->oldest_sequence))
        session->oldest_sequence++;
    session->progress_at = session->now;
    session->close_acknowledged |= frame.type == FRAME_CLOSE;
    if (stripe->op)
        op_stripe_settled(stripe->op, &frame, status, value);
}

void stripe_settle(struct session *session, struct stripe *stripe, int status, uint64_t value)
{
    for (struct stripe *due = NULL;; due = due->next_answered) {
        for (struct stripe *next; (next = stripe->answered_successors); due = next) {
            stripe->answered_successors = next->next_answered;
            next->next_answered = due;
        }
        settle_one(session, stripe, status, value);
        if (!(stripe = due))
            return;
        status = stripe->status;
        value = stripe->value;
    }
}

/* Ends a read by telling the peer first. A copy may still be on its way, or wait for its answer
 * there, and the owner may free the memory once the read has ended. */
void stripe_retire_read(struct session *session, struct stripe *stripe, int status)
{
    assert(stripe->frame.type == FRAME_READ && !stripe->answered_successors);
    if (!stripe->position && !stripe->was_resent) {
        stripe_settle(session, stripe, status, 0);
        return;
    }
    if (stripe->writer)
        link_rx_divert(stripe->writer);
    unassign(stripe);
    session->holdable_bytes -= stripe->frame.after ? frame_held_bytes(&stripe->frame) : 0;
    *stripe =
        (struct stripe){.frame = {.type = FRAME_READ_DONE, .sequence = stripe->frame.sequence},
                        .op = stripe->op,
                        .is_small = true,
                        .status = (uint8_t)status};
    list_init(&stripe->node);
    stripe_dispatch(session, stripe);
    liveness_expect_answer(session);
}

/* Settles the stripe after its predecessor, so that chained operations also end in their order. */
static void settle_in_turn(struct session *session, struct stripe *stripe, int status,
                           uint64_t value)
{
    struct stripe *before = predecessor_of(session, stripe);
    if (stripe->frame.type == FRAME_READ_DONE) {
        stripe_settle(session, stripe, stripe->status, 0);
    } else if (stripe->frame.type == FRAME_READ && stripe->was_resent) {
        stripe_retire_read(session, stripe, status);
    } else if (!before || stripe->frame.type == FRAME_READ) {
        stripe_settle(session, stripe, status, value);
    } else if (!stripe->is_answered) {
        unassign(stripe);
        stripe->is_answered = true;
        stripe->status = (uint8_t)status;
        stripe->value = value;
        stripe->next_answered = before->answered_successors;
        before->answered_successors = stripe;
    }
}

/* A rail keeps its order. So what was sent on it before something that was answered is lost. */
void stripes_lost_before(struct link *link, enum direction direction, uint64_t position)
{
    struct stripe *stripe;
    while ((stripe = LIST_FIRST(&link->flows[direction].in_flight, struct stripe, node)) &&
           stripe->position < position)
        resend(link->session, stripe);
}

void stripe_answered(struct link *link, struct stripe *stripe, uint8_t attempt, int status,
                     uint64_t value)
{
    struct session *session = link->session;
    bool is_in_flight = stripe->link && stripe->position && stripe->frame.attempt == attempt;
    bool is_latest = is_in_flight && stripe->link == link;
    if (is_latest)
        stripes_lost_before(link, stripe_direction(stripe), stripe->position);
    if (status <= TBR_CANCELLED) {
        /* A held stripe's status comes on its predecessor's link, and may overtake the ack that it
         * is held. */
        if (is_latest || (is_in_flight && stripe->frame.after))
            pacing_delivered(stripe->link, stripe);
        settle_in_turn(session, stripe, status, value);
    } else if (is_latest && status == STRIPE_HELD) {
        pacing_delivered(link, stripe);
        unassign(stripe);
        list_append(&session->held_by_peer, &stripe->node);
    } else if (is_latest) {
        /* Perhaps no rail is at fault, and the memory at one end changes as it moves. */
        if (status == RETRY_DAMAGED)
            stripe->frame.flags |= FLAG_BOUNCE;
        resend(session, stripe);
    }
}

static void resend_all(struct session *session, struct list *stripes)
{
    struct stripe *stripe;
    while ((stripe = LIST_FIRST(stripes, struct stripe, node)))
        resend(session, stripe);
}

/* Moves all stripes of a link to the others. It must not be usable. */
void stripes_evacuate(struct link *link)
{
    assert(!link_is_usable(link));
    resend_all(link->session, &link->flows[PUSH].in_flight);
    resend_all(link->session, &link->flows[PULL].in_flight);
    resend_all(link->session, &link->queued);
}

/* Dispatches the stripes that wait for a link. The session must have a usable one. */
void stripes_reassign(struct session *session)
{
    resend_all(session, &session->unassigned);
}

/* Resends held stripes, which no link times. If one's predecessor has been settled for a whole
 * tick, its status was lost, and probably those behind it too. The peer answers each copy. */
void stripes_watch_held(struct session *session)
{
    struct list *all = &session->held_by_peer;
    for (struct list *node = all->next; node != all; node = node->next) {
        struct stripe *stripe = CONTAINER_OF(node, struct stripe, node);
        if (stripe->is_due) {
            resend_all(session, all);
            return;
        }
        stripe->is_due = !predecessor_of(session, stripe);
    }
}
