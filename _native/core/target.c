/* Carrying out the peer's stripes: each once, in the order that it asks for, within its rights. */
#include <string.h>

#include "reduce.h"
#include "session.h"
#include "util/store.h"

static const struct receipt *predecessor(struct session *session, const struct frame *frame)
{
    uint64_t sequence = frame->sequence - frame->after;
    const struct receipt *receipt = receipt_of(session, sequence);
    return receipt->sequence == sequence && receipt->done ? receipt : NULL;
}

static struct channel *channel_of(struct session *session, const struct frame *frame)
{
    return frame->lane >> 1 < TBR_CHANNELS ? session_channel(session, frame->lane >> 1) : NULL;
}

int target_reject(struct session *session)
{
    session_fail(session, TBR_PEER_FAULTY);
    return RETRY_BUSY;
}

static int place_message(struct session *session, const struct frame *frame,
                         struct placement *placement)
{
    struct channel *channel = channel_of(session, frame);
    if (!channel ||
        ((frame->lane & 1) == NOTIFICATIONS &&
         (frame->size != sizeof(struct tbr_notification) || frame->length != frame->size)))
        return target_reject(session);
    struct message *message =
        receive_queue_admit(session, &channel->receive_queues[frame->lane & 1], frame);
    if (!message)
        return target_reject(session);
    message->writers++;
    placement->message = message;
    placement->target = frame->length ? message->data + frame->offset : NULL;
    return TBR_OK;
}

static int place_elements(struct session *session, const struct frame *frame, uint64_t nbytes,
                          size_t element_bytes, struct placement *placement)
{
    int status = region_locate(session, frame->key, frame->offset, nbytes, frame->size,
                               TBR_MAY_MODIFY, placement);
    bool fits =
        !placement->is_indirect && !(((uintptr_t)placement->target | nbytes) % element_bytes);
    return status || fits ? status : TBR_MISALIGNED;
}

static int place_atomic(struct session *session, const struct frame *frame,
                        struct placement *placement)
{
    if (frame->length != (frame->type == FRAME_FETCH_ADD ? 1 : 2) * sizeof(uint64_t))
        return target_reject(session);
    return place_elements(session, frame, sizeof(uint64_t), sizeof(uint64_t), placement);
}

static int place_accumulate(struct session *session, const struct frame *frame,
                            struct placement *placement)
{
    size_t element_bytes = reduction_element_bytes(frame->lane);
    return element_bytes ? place_elements(session, frame, frame->length, element_bytes, placement)
                         : TBR_UNSUPPORTED;
}

static int place_by_type(struct session *session, const struct frame *frame,
                         struct placement *placement)
{
    switch (frame->type) {
    case FRAME_WRITE:
        return region_locate(session, frame->key, frame->offset, frame->length, frame->size,
                             TBR_MAY_WRITE, placement);
    case FRAME_FETCH_ADD:
    case FRAME_COMPARE_SWAP:
        return place_atomic(session, frame, placement);
    case FRAME_MESSAGE:
        return place_message(session, frame, placement);
    case FRAME_ACCUMULATE:
        return place_accumulate(session, frame, placement);
    case FRAME_PACKED:
        return TBR_OK;
    case FRAME_VOID:
        return TBR_CANCELLED;
    default:
        return frame->type <= FRAME_CLOSE ? TBR_OK : TBR_UNSUPPORTED;
    }
}

static int place_in_turn(struct link *link, const struct frame *frame, struct placement *placement)
{
    struct session *session = link->session;
    if (frame->flags & FLAG_ROWS) {
        bool may_have = frame->type == FRAME_WRITE || frame->type == FRAME_ACCUMULATE;
        return may_have && !frame->after ? rows_place(link, frame, placement)
                                         : target_reject(session);
    }
    const struct receipt *before = frame->after ? predecessor(session, frame) : NULL;
    if (frame->after && !before) {
        placement->held = held_new(session, frame);
        placement->target = placement->held ? placement->held->payload : NULL;
        return placement->held ? TBR_OK : RETRY_BUSY;
    }
    if (before && before->status && (frame->flags & FLAG_NEEDS_SUCCESS))
        return frame->type == FRAME_MESSAGE ? TBR_CANCELLED : before->status;
    return place_by_type(session, frame, placement);
}

/* A read is never held: its sender may forget it, and so could not count it. */
static int place_read(struct session *session, const struct frame *frame)
{
    if (frame->after && !predecessor(session, frame))
        return RETRY_EARLY;
    return frame->size > TBR_MAX_STRIPE ? target_reject(session) : TBR_OK;
}

void target_place(struct link *link, const struct frame *frame, struct placement *placement)
{
    struct session *session = link->session;
    struct receipt *receipt = receipt_of(session, frame->sequence);
    if (frame->type == FRAME_READ) {
        placement->status = place_read(session, frame);
    } else if (receipt->sequence > frame->sequence ||
               (receipt->sequence == frame->sequence && receipt->done)) {
        placement->status = RETRY_BUSY;
    } else if (frame->after >= STRIPE_WINDOW ||
               ((receipt->writer || receipt->is_held) && receipt->sequence != frame->sequence)) {
        placement->status = target_reject(session);
    } else if (receipt->is_held) {
        placement->status = STRIPE_HELD;
    } else if (placement_claim(link, frame, &receipt->writer, placement)) {
        receipt->sequence = frame->sequence;
        receipt->done = false;
        placement->status = place_in_turn(link, frame, placement);
    }
}

static uint64_t apply_atomic(const struct frame *frame, uint8_t *target, const uint8_t *payload)
{
    uint64_t *word = (uint64_t *)(void *)target, operands[2] = {0};
    memcpy(operands, payload, frame->length);
    if (frame->type == FRAME_FETCH_ADD)
        return __atomic_fetch_add(word, operands[0], __ATOMIC_SEQ_CST);
    __atomic_compare_exchange_n(word, &operands[1], operands[0], false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    return operands[1];
}

static void apply_accumulate(const struct session_host *host, const struct frame *frame,
                             uint8_t *target, const uint8_t *payload)
{
    for (size_t done = 0, nbytes; done < frame->length; done += nbytes) {
        nbytes =
            smaller(frame->length - done, GUARD_BYTES - (uintptr_t)(target + done) % GUARD_BYTES);
        host->guard(host->context, target + done, true);
        reduce(frame->lane, target + done, target + done, payload + done, nbytes);
        host->guard(host->context, target + done, false);
    }
}

/* A peer may not announce a write that it could not have made. */
static int check_notification(struct session *session, const uint8_t *payload)
{
    struct tbr_notification notification;
    memcpy(&notification, payload, sizeof notification);
    uint64_t nbytes = notification.offset == UINT64_MAX ? 0 : notification.nbytes;
    return region_locate(session, notification.key, notification.offset, 0, nbytes,
                         TBR_MAY_WRITE | TBR_MAY_MODIFY, &(struct placement){0});
}

static int land_message(struct session *session, const struct frame *frame,
                        struct placement *placement, const uint8_t *payload)
{
    struct message *message = placement->message;
    struct receive_queue *queue = &channel_of(session, frame)->receive_queues[frame->lane & 1];
    int status = (frame->lane & 1) == NOTIFICATIONS ? check_notification(session, payload) : TBR_OK;
    placement_release(placement);
    if (!status)
        receive_queue_landed(session, queue, message, frame);
    return status;
}

static void take_close(struct session *session)
{
    session->peer_closed = session->closing = true;
    receive_queues_wake(session);
    /* No credit will come for the messages that are offered. */
    for (struct list *node = session->live.next; node != &session->live; node = node->next)
        channel_schedule(CONTAINER_OF(node, struct op, live_node)->channel);
}

static bool take_lane_control(struct session *session, const struct frame *frame)
{
    struct channel *channel = channel_of(session, frame);
    if (!channel)
        return false;
    switch (frame->type) {
    case FRAME_OFFER:
        return receive_queue_take_offer(session, &channel->receive_queues[frame->lane & 1], frame);
    case FRAME_DROP:
        return receive_queue_take_drop(session, &channel->receive_queues[frame->lane & 1], frame);
    case FRAME_GRANT:
        return send_queue_take_grant(channel, frame);
    default:
        return send_queue_take_credit(channel, frame);
    }
}

static void store(const struct placement *placement, uint64_t offset, const uint8_t *bytes,
                  size_t nbytes)
{
    assert(placement->target || placement->is_indirect || !nbytes);
    if (placement->is_indirect)
        parts_scatter(placement->region, offset, bytes, nbytes);
    else if (placement->is_watched || nbytes <= sizeof(uint64_t))
        store_in_order(placement->target, bytes, nbytes);
    else
        memcpy(placement->target, bytes, nbytes);
}

int session_store(struct session *session, uint64_t key, uint64_t offset, const uint8_t *bytes,
                  size_t nbytes)
{
    struct placement placement = {0};
    int status = region_locate(session, key, offset, nbytes, 0, TBR_MAY_WRITE, &placement);
    if (!status)
        store(&placement, offset, bytes, nbytes);
    return status;
}

static int apply_packed(struct session *session, const struct frame *frame, const uint8_t *payload,
                        uint64_t *count)
{
    struct tbr_packed_write write;
    for (size_t at = 0; at < frame->length; at += (write.nbytes + 7) & ~UINT64_C(7), ++*count) {
        if (frame->length - at < sizeof write)
            return target_reject(session);
        memcpy(&write, payload + at, sizeof write);
        at += sizeof write;
        int status =
            write.nbytes > frame->length - at
                ? target_reject(session)
                : session_store(session, frame->key, write.offset, payload + at, write.nbytes);
        if (status)
            return status;
    }
    return TBR_OK;
}

static int apply(struct session *session, const struct frame *frame, struct placement *placement,
                 const uint8_t *payload, uint64_t *value)
{
    switch (frame->type) {
    case FRAME_WRITE:
    case FRAME_MESSAGE:
        if (payload)
            store(placement, frame->offset, payload, frame->length);
        return placement->message ? land_message(session, frame, placement, payload) : TBR_OK;
    case FRAME_FETCH_ADD:
    case FRAME_COMPARE_SWAP:
        session->host.guard(session->host.context, placement->target, true);
        *value = apply_atomic(frame, placement->target, payload);
        session->host.guard(session->host.context, placement->target, false);
        return TBR_OK;
    case FRAME_ACCUMULATE:
        apply_accumulate(&session->host, frame, placement->target, payload);
        return TBR_OK;
    case FRAME_PACKED:
        return apply_packed(session, frame, payload, value);
    case FRAME_CLOSE:
        if (!session->peer_closed)
            take_close(session);
        return TBR_OK;
    default:
        return take_lane_control(session, frame) ? TBR_OK : target_reject(session);
    }
}

static int apply_rows(struct session *session, const struct frame *frame,
                      const struct placement *whole, const uint8_t *payload)
{
    const struct rows *rows = whole->rows;
    if (frame->type == FRAME_WRITE && !whole->is_indirect) {
        space_store(&(struct space){.rows = rows}, 0, payload, frame->length);
        return TBR_OK;
    }
    /* Each row is placed and applied as a stripe of its own would be. */
    struct frame row = *frame;
    row.size = row.length = (uint32_t)rows->row_bytes;
    for (size_t at = 0; at < rows->count; at++, payload += row.length) {
        struct placement placement = {0};
        row.offset = rows->offsets[at];
        placement.status = place_by_type(session, &row, &placement);
        placement_check(session, &row, &placement);
        if (placement.status)
            return placement.status;
        apply(session, &row, &placement, payload, NULL);
    }
    return TBR_OK;
}

static void carry_out(struct link *link, const struct frame *frame, struct placement *placement,
                      const uint8_t *payload, struct held **due)
{
    struct session *session = link->session;
    struct receipt *receipt = receipt_of(session, frame->sequence);
    int status = placement->status;
    uint64_t value = 0;
    if (!status)
        status = placement->rows && payload ? apply_rows(session, frame, placement, payload)
                                            : apply(session, frame, placement, payload, &value);
    placement_release(placement);
    if (status && status <= TBR_CANCELLED)
        gate_bar(session, frame->key);
    if (status <= TBR_CANCELLED) {
        receipt->value = value;
        receipt->status = (uint8_t)status;
        receipt->done = true;
        held_release(session, frame->sequence, due);
    }
    if (receipt->sequence == frame->sequence && receipt->done)
        link_acknowledge(link, frame, receipt->status, receipt->value);
    else
        link_acknowledge(link, frame, status, 0);
}

/* Its predecessor may have been carried out while it arrived. */
static void hold(struct link *link, const struct frame *frame, struct placement *placement,
                 const uint8_t *payload, struct held **due)
{
    struct held *held = placement->held;
    if (payload)
        memcpy(held->payload, payload, frame->length);
    placement->held = NULL;
    placement_release(placement);
    if (predecessor(link->session, frame)) {
        *due = held;
    } else {
        held_keep(held);
        link_acknowledge(link, frame, STRIPE_HELD, 0);
    }
}

void target_finish(struct link *link, const struct frame *frame, struct placement *placement,
                   const uint8_t *payload)
{
    struct session *session = link->session;
    link->stripes_served++;
    session->progress_at = session->now;
    if (frame->type == FRAME_READ) {
        link_answer(link, frame, placement->status);
        return;
    }
    if (frame_carries_data(frame))
        link->stats.bytes_received += frame->length;
    struct held *due = NULL;
    (placement->held && !placement->status ? hold : carry_out)(link, frame, placement, payload,
                                                               &due);
    for (struct held *held; (held = due); held_free(held)) {
        due = held->next;
        if (session->verdict)
            continue;
        struct placement turn = {0};
        /* Only a peer that reuses the numbers in its window can make it early again. */
        turn.status = predecessor(session, &held->frame) ? place_in_turn(link, &held->frame, &turn)
                                                         : target_reject(session);
        placement_check(session, &held->frame, &turn);
        carry_out(link, &held->frame, &turn, held->payload, &due);
    }
}
