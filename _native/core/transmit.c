/* What a link sends next: acknowledgements, then small stripes, then all that is large in turn. */
#include <stdlib.h>
#include <string.h>

#include "session.h"

/* An honest peer has at most a window of stripes unanswered, besides a few repeats. */
#define FIFO_LIMIT (2 * STRIPE_WINDOW)
#define ACKS_PER_FRAME (INLINE_PAYLOAD / sizeof(struct ack))
#define GATHER_STRIPES 64
#define MOST_DELAYED_ACKS 2

static void *fifo_at(const struct fifo *fifo, size_t index, size_t entry_size)
{
    return fifo->entries + (fifo->first + index) * entry_size;
}

static void *fifo_push(struct fifo *fifo, size_t entry_size)
{
    if (fifo->count >= FIFO_LIMIT)
        return NULL;
    if (fifo->first + fifo->count == fifo->capacity) {
        size_t capacity = larger(2 * fifo->count, 16);
        uint8_t *entries = malloc(capacity * entry_size);
        if (!entries)
            return NULL;
        if (fifo->count)
            memcpy(entries, fifo_at(fifo, 0, entry_size), fifo->count * entry_size);
        free(fifo->entries);
        *fifo = (struct fifo){entries, 0, fifo->count, capacity};
    }
    return fifo_at(fifo, fifo->count++, entry_size);
}

static void fifo_drop(struct fifo *fifo, size_t count)
{
    fifo->count -= count;
    fifo->first = fifo->count ? fifo->first + count : 0;
}

void link_acknowledge(struct link *link, const struct frame *frame, int status, uint64_t value)
{
    struct fifo *acks = &link->acks;
    /* Several in a row show that there is no traffic for their answers to ride on. */
    if ((frame->flags & FLAG_DELAYED_ACK) && !status && link->delayed_acks++ < MOST_DELAYED_ACKS)
        liveness_expect_answer(link->session);
    else
        link->acks_due = true;
    struct ack *ack = acks->count ? fifo_at(acks, acks->count - 1, sizeof *ack) : NULL;
    if (ack && ack->sequence + ack->count == frame->sequence && ack->count < UINT8_MAX &&
        ack->status == status && ack->attempt == frame->attempt && ack->value == value)
        ack->count++;
    else if ((ack = fifo_push(acks, sizeof *ack)))
        *ack = (struct ack){frame->sequence, value, 1, frame->attempt, (uint8_t)status, {0}};
}

/* Queues an answer. Its region is looked up only when it is sent, so it may close meanwhile. */
void link_answer(struct link *link, const struct frame *frame, int status)
{
    struct answer *answer = fifo_push(&link->answers, sizeof *answer);
    struct rows *rows = NULL;
    if (answer && !status && frame->type == FRAME_READ && (frame->flags & FLAG_ROWS))
        status = rows_keep(link, frame, &rows);
    if (answer)
        *answer = (struct answer){
            .sequence = frame->sequence,
            .key = frame->key,
            .offset = frame->offset,
            .nbytes = (uint32_t)frame->size,
            .type = frame->type == FRAME_PING ? FRAME_PONG : FRAME_ANSWER,
            .attempt = frame->attempt,
            .flags = frame->flags & FLAG_BOUNCE,
            .status = (uint8_t)status,
            .rows = rows,
        };
}

static void drop_answer(struct link *link)
{
    const struct answer *answer = fifo_at(&link->answers, 0, sizeof *answer);
    rows_free_kept(link, answer->rows);
    fifo_drop(&link->answers, 1);
}

void link_drop_answers(struct link *link)
{
    while (link->answers.count)
        drop_answer(link);
}

static void send_plain(struct link *link, struct frame frame, const void *payload)
{
    link_tx_add(link, frame, payload, (struct piece_owner){0});
}

static void send_acks(struct link *link)
{
    while (link->acks.count && link_tx_has_room(link)) {
        size_t count = smaller(link->acks.count, ACKS_PER_FRAME);
        struct frame frame = {.type = FRAME_ACK, .length = (uint32_t)(count * sizeof(struct ack))};
        send_plain(link, frame, fifo_at(&link->acks, 0, sizeof(struct ack)));
        fifo_drop(&link->acks, count);
    }
    link->acks_due = link->acks.count != 0;
    link->delayed_acks = 0;
}

static void send_ping(struct link *link)
{
    link->ping_due = false;
    link->probes++;
    link->pinged_at = link->session->now;
    if (!link->ping_awaited_since)
        link->ping_awaited_since = link->pinged_at;
    struct frame ping = {.type = FRAME_PING,
                         .flags = link->session->closing ? FLAG_CLOSING : 0,
                         .sequence = link->stripes_sent,
                         .offset = link->pinged_at};
    send_plain(link, ping, NULL);
}

/* Finds a read's bytes. If they do not lie together, the owner lists them. */
static int load(struct session *session, const struct answer *answer, const uint8_t **bytes,
                struct piece_owner *owner)
{
    const struct rows *rows = answer->rows;
    struct placement source = {0};
    if (target_read_is_over(session, answer->sequence))
        return RETRY_BUSY;
    for (size_t at = 0; at < (rows ? rows->count : 1); at++) {
        uint64_t offset = rows ? rows->offsets[at] : answer->offset;
        size_t nbytes = rows ? rows->row_bytes : answer->nbytes;
        int status = region_locate(session, answer->key, offset, nbytes, 0, TBR_MAY_READ, &source);
        if (status)
            return status;
        if (source.is_indirect ? !parts_list(source.region, offset, nbytes, &owner->runs)
                               : rows && !run_list_add(&owner->runs, source.target, nbytes))
            return RETRY_BUSY;
    }
    owner->read = answer->sequence;
    owner->key = answer->key;
    if (owner->runs) {
        owner->region = session->recent_region; /* the whole, if it is in parts */
    } else {
        *bytes = source.target;
        owner->region = source.region;
        owner->extent = extent_of(NULL, source.region);
    }
    return TBR_OK;
}

static bool send_answer(struct link *link)
{
    if (!link->answers.count)
        return false;
    const struct answer *answer = fifo_at(&link->answers, 0, sizeof *answer);
    struct frame frame = {.type = answer->type,
                          .flags = answer->flags,
                          .attempt = answer->attempt,
                          .status = answer->status,
                          .sequence = answer->sequence,
                          .offset = answer->offset};
    const uint8_t *bytes = NULL;
    struct piece_owner owner = {0};
    if (answer->type == FRAME_ANSWER && !frame.status) {
        frame.status = (uint8_t)load(link->session, answer, &bytes, &owner);
        frame.length = frame.status ? 0 : answer->nbytes;
        frame.flags |= owner.region && (owner.region->rights & TBR_IS_UNCACHED) ? FLAG_BOUNCE : 0;
    }
    if (!link_tx_add(link, frame, bytes, owner)) {
        frame.status = TBR_FAULT;
        frame.length = 0;
        send_plain(link, frame, NULL);
    }
    drop_answer(link);
    return true;
}

static void send_rows(struct link *link, const struct stripe *stripe)
{
    struct frame frame = {.type = FRAME_ROWS,
                          .length = stripe->row_count * (uint32_t)sizeof *stripe->rows,
                          .sequence = stripe->frame.sequence,
                          .size = stripe->op->request.row_bytes};
    send_plain(link, frame, stripe->rows);
}

/* Adds a stripe of ours to the batch. Returns why it could not, if it could not. */
static int send_with_payload(struct link *link, const struct stripe *stripe)
{
    struct space space = space_of(stripe);
    struct piece_owner owner = {.op = stripe->op};
    if (!space.runs) {
        owner.extent = space.extent;
    } else if (!run_list_add_space(&owner.runs, &space)) {
        free(owner.runs);
        return TBR_NO_MEMORY;
    }
    if (stripe->frame.flags & FLAG_ROWS)
        send_rows(link, stripe);
    return link_tx_add(link, stripe->frame, stripe->data, owner) ? TBR_OK : TBR_FAULT;
}

static void send_stripe(struct link *link, struct stripe *stripe)
{
    assert(stripe->link == link && !stripe->position);
    struct frame frame = stripe->frame;
    list_remove(&stripe->node);
    list_append(&link->flows[stripe_direction(stripe)].in_flight, &stripe->node);
    link->queued_count--;
    link->queued_bytes -= stripe->nbytes;
    link->ring_load += pacing_ring_frames(link, stripe_cost(stripe));
    stripe->position = ++link->stripes_sent;
    if (frame.length && !stripe->op->status) {
        if (!(stripe->op->status = send_with_payload(link, stripe)))
            return;
        cut_no_more(stripe->op);
    }
    /* The buffer may be gone. The void uses up the number, so that no earlier copy can land. */
    if (frame.length) {
        frame.type = FRAME_VOID;
        frame.length = 0;
        frame.flags &= (uint8_t)~FLAG_ROWS;
    }
    if (frame.flags & FLAG_ROWS)
        send_rows(link, stripe);
    send_plain(link, frame, NULL);
}

static bool send_bulk(struct link *link, enum direction direction)
{
    uint64_t share = pacing_share(link, direction);
    if (share)
        send_stripe(link, cut_next(link, direction, share));
    return share != 0;
}

/* The link's next queued stripe. NULL if there is none, or if it must wait for room in the ring. */
static struct stripe *next_queued(const struct link *link)
{
    struct stripe *stripe = LIST_FIRST(&link->queued, struct stripe, node);
    return stripe && pacing_fits_ring(link, stripe_cost(stripe)) ? stripe : NULL;
}

static bool send_queued(struct link *link, uint64_t most_bytes)
{
    struct stripe *stripe = next_queued(link);
    if (!stripe || stripe->nbytes > most_bytes)
        return false;
    send_stripe(link, stripe);
    return true;
}

static bool send_next(struct link *link)
{
    if (send_queued(link, LEAST_SHARE) || send_bulk(link, PULL))
        return true;
    for (unsigned tries = 0; tries < 3; tries++) {
        link->turn = (link->turn + 1) % 3;
        if (link->turn == 0   ? send_queued(link, UINT64_MAX)
            : link->turn == 1 ? send_answer(link)
                              : send_bulk(link, PUSH))
            return true;
    }
    return false;
}

bool link_has_output(const struct link *link)
{
    if (link->failed)
        return false;
    if (link->tx.nbytes || link->parting)
        return link->tx.nbytes || link->bye_due;
    return next_queued(link) || (link->acks_due && !link->session->defers_acks) ||
           link->answers.count || link->ping_due || pacing_share(link, PUSH) ||
           pacing_share(link, PULL);
}

bool link_has_only_acks(const struct link *link)
{
    return !(link->tx.nbytes || link->queued_count || link->answers.count || link->ping_due ||
             link->parting || link->session->backlog[PUSH] || link->session->backlog[PULL]);
}

bool link_output_can_wait(const struct link *link)
{
    const struct session *session = link->session;
    return link->queued_count < GATHER_STRIPES && link->queued_bytes < INLINE_PAYLOAD &&
           !session->backlog[PUSH] && !session->backlog[PULL] && !link->stalled &&
           link->flows[PUSH].bytes + link->flows[PULL].bytes < 4 * SMALL_OPERATION &&
           !(list_empty(&link->flows[PUSH].in_flight) && list_empty(&link->flows[PULL].in_flight));
}

static void compose(struct link *link)
{
    receive_queues_add_credit(link->session);
    send_acks(link);
    if (!link_tx_has_room(link))
        return;
    if (link->bye_due) {
        link->bye_due = false;
        send_plain(link, (struct frame){.type = FRAME_BYE, .status = (uint8_t)link->bye_reason},
                   NULL);
    } else if (link->ping_due) {
        send_ping(link);
    }
    while (!link->parting && link_tx_has_room(link) && send_next(link)) {
    }
}

bool link_fill(struct link *link, uint64_t now)
{
    assert(!link->tx.busy);
    session_enter(link->session, now);
    if (!link->tx.nbytes)
        compose(link);
    link->tx.busy = link->tx.nbytes && !link->failed;
    return link->tx.busy;
}
