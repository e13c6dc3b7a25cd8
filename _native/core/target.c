/* Carrying out the peer's stripes: each once, in the order that it asks for, within its rights. */
#include <string.h>

#include "reduce.h"
#include "session.h"
#include "util/faults.h"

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
    if (frame->length && message->receive && message->receive->request.runs) {
        struct runs all = runs_of_receive(message->receive);
        placement->runs = runs_around(&all, frame->offset, frame->length);
        placement->target = runs_at(&placement->runs, frame->offset, 1).iov_base;
    } else {
        placement->target = frame->length ? message->data + frame->offset : NULL;
    }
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
    case FRAME_READ_DONE:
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
    if (before && (frame->flags & FLAG_NEEDS_SUCCESS)) {
        if (frame->type == FRAME_MESSAGE ? before->chain_has_failed : before->status)
            return frame->type == FRAME_MESSAGE ? TBR_CANCELLED : before->status;
    }
    return place_by_type(session, frame, placement);
}

/* Whether the read's sender no longer waits for it, so the owner may have freed the memory. */
bool target_read_is_over(struct session *session, uint64_t sequence)
{
    const struct receipt *receipt = receipt_of(session, sequence);
    return receipt->sequence != sequence || receipt->done;
}

/* A read is never held. Each attempt is answered once, though a lossy rail may repeat it. */
static int place_read(struct session *session, const struct frame *frame, struct receipt *receipt)
{
    if (receipt->sequence == frame->sequence && receipt->attempt == frame->attempt)
        return RETRY_BUSY;
    receipt->sequence = frame->sequence;
    receipt->attempt = frame->attempt;
    receipt->done = false;
    if (frame->after && !predecessor(session, frame))
        return RETRY_EARLY;
    return frame->size > TBR_MAX_STRIPE ? target_reject(session) : TBR_OK;
}

void target_place(struct link *link, const struct frame *frame, struct placement *placement)
{
    struct session *session = link->session;
    struct receipt *receipt = receipt_of(session, frame->sequence);
    if (receipt->sequence > frame->sequence ||
        (receipt->sequence == frame->sequence && receipt->done)) {
        placement->status = RETRY_BUSY;
    } else if (frame->after >= STRIPE_WINDOW ||
               ((receipt->writer || receipt->is_held) && receipt->sequence != frame->sequence)) {
        placement->status = target_reject(session);
    } else if (frame->type == FRAME_READ) {
        placement->status = place_read(session, frame, receipt);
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

static bool try_atomic(const struct frame *frame, uint8_t *target, const uint8_t *payload,
                       uint64_t *value)
{
    TRY_ACCESS(*value = apply_atomic(frame, target, payload));
}

static bool try_reduce(unsigned reduction, uint8_t *target, const uint8_t *operands, size_t nbytes)
{
    TRY_ACCESS(reduce(reduction, target, target, operands, nbytes));
}

/* Applies an atomic or an accumulate, under the host's guard. */
static int modify(const struct session_host *host, const struct frame *frame, uint8_t *target,
                  const uint8_t *payload, uint64_t *value)
{
    bool accumulates = frame->type == FRAME_ACCUMULATE, works = true;
    size_t length = accumulates ? frame->length : sizeof(uint64_t);
    for (size_t done = 0, nbytes; works && done < length; done += nbytes) {
        nbytes = smaller(length - done, GUARD_BYTES - (uintptr_t)(target + done) % GUARD_BYTES);
        host->guard(host->context, target + done, true);
        works = accumulates ? try_reduce(frame->lane, target + done, payload + done, nbytes)
                            : try_atomic(frame, target, payload, value);
        host->guard(host->context, target + done, false);
    }
    return works ? TBR_OK : TBR_FAULT;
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
    int status = message->is_refused ? TBR_FAULT : TBR_OK;
    if (!status && (frame->lane & 1) == NOTIFICATIONS)
        status = check_notification(session, payload);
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

static int store(const struct placement *placement, uint64_t offset, const uint8_t *bytes,
                 size_t nbytes)
{
    assert(placement->target || placement->is_indirect || !nbytes);
    if (!nbytes)
        return TBR_OK;
    if (placement->runs.count > 1) {
        struct space space = {.runs = &placement->runs, .skipped = offset};
        return try_space_store(&space, 0, bytes, nbytes) ? TBR_OK : TBR_FAULT;
    }
    bool works = placement->is_indirect ? parts_scatter(placement->region, offset, bytes, nbytes)
                 : placement->is_watched || nbytes <= sizeof(uint64_t)
                     ? try_store_in_order(placement->target, bytes, nbytes)
                     : try_copy(placement->target, bytes, nbytes);
    return works ? TBR_OK : TBR_FAULT;
}

int session_store(struct session *session, uint64_t key, uint64_t offset, const uint8_t *bytes,
                  size_t nbytes)
{
    struct placement placement = {0};
    int status = region_locate(session, key, offset, nbytes, 0, TBR_MAY_WRITE, &placement);
    return status ? status : store(&placement, offset, bytes, nbytes);
}

/* Stops answers to a read from using its memory. One still queued is dropped in its turn. */
static int end_read(struct session *session, uint64_t sequence)
{
    for (unsigned at = 0; at < session->link_count; at++)
        if (!link_tx_detach_read(session->links[at], sequence))
            return RETRY_BUSY;
    return TBR_OK;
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
        return payload ? store(placement, frame->offset, payload, frame->length) : TBR_OK;
    case FRAME_MESSAGE:
        if (payload && store(placement, frame->offset, payload, frame->length))
            message_refuse(placement->message);
        return land_message(session, frame, placement, payload);
    case FRAME_FETCH_ADD:
    case FRAME_COMPARE_SWAP:
    case FRAME_ACCUMULATE:
        return modify(&session->host, frame, placement->target, payload, value);
    case FRAME_READ_DONE:
        return end_read(session, frame->sequence);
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
    if (frame->type == FRAME_WRITE && !whole->is_indirect)
        return try_space_store(&(struct space){.rows = rows}, 0, payload, frame->length)
                   ? TBR_OK
                   : TBR_FAULT;
    /* Each row is placed and applied as a stripe of its own would be. */
    struct frame row = *frame;
    row.size = row.length = (uint32_t)rows->row_bytes;
    for (size_t at = 0; at < rows->count; at++, payload += row.length) {
        struct placement placement = {0};
        row.offset = rows->offsets[at];
        int status = place_by_type(session, &row, &placement);
        if (status || (status = apply(session, &row, &placement, payload, NULL)))
            return status;
    }
    return TBR_OK;
}

static void carry_out(struct link *link, const struct frame *frame, struct placement *placement,
                      const uint8_t *payload)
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
        const struct receipt *before = frame->after ? predecessor(session, frame) : NULL;
        receipt->chain_has_failed = status || (before && before->chain_has_failed);
        receipt->value = value;
        receipt->status = (uint8_t)status;
        receipt->done = true;
        held_release(session, frame->sequence, &link->rx.due);
    }
    if (receipt->sequence == frame->sequence && receipt->done)
        link_acknowledge(link, frame, receipt->status, receipt->value);
    else
        link_acknowledge(link, frame, status, 0);
}

/* Holds an early stripe, or makes it due if its predecessor was carried out while it arrived. */
static void hold(struct link *link, const struct frame *frame, struct placement *placement,
                 const uint8_t *payload)
{
    struct held *held = placement->held;
    if (payload)
        memcpy(held->payload, payload, frame->length);
    placement->held = NULL;
    placement_release(placement);
    receipt_of(link->session, frame->sequence)->is_held = true;
    if (predecessor(link->session, frame)) {
        held->next = link->rx.due;
        link->rx.due = held;
    } else {
        held_keep(held);
        link_acknowledge(link, frame, STRIPE_HELD, 0);
    }
}

/* Takes the first stripe that is due, and finds its place. */
static struct held *place_due(struct link *link, struct placement *placement)
{
    struct session *session = link->session;
    struct held *held = link->rx.due;
    link->rx.due = held->next;
    *placement = (struct placement){0};
    /* Only a peer that reuses the numbers in its window can make it early again. */
    placement->status = session->end_status ? RETRY_BUSY
                        : predecessor(session, &held->frame)
                            ? place_in_turn(link, &held->frame, placement)
                            : target_reject(session);
    return held;
}

static void finish_held(struct link *link, struct held *held, struct placement *placement,
                        const uint8_t *payload)
{
    receipt_of(link->session, held->frame.sequence)->is_held = false;
    if (link->session->end_status)
        placement_release(placement);
    else
        carry_out(link, &held->frame, placement, payload);
    held_free(held);
}

/* Carries out due stripes up to the first large write, whose copy would hold up other rails. */
static void carry_out_due(struct link *link)
{
    struct held *held;
    while ((held = link->rx.due) &&
           (held->frame.type != FRAME_WRITE || held->frame.length <= INLINE_PAYLOAD)) {
        struct placement placement;
        place_due(link, &placement);
        finish_held(link, held, &placement, held->payload);
    }
}

static void finish_storing(struct link *link, const uint8_t *payload)
{
    finish_held(link, link->rx.storing, &link->rx.storing_place, payload);
    carry_out_due(link);
    session_advance(link->session);
}

bool link_place_held(struct link *link)
{
    struct link_rx *rx = &link->rx;
    while (rx->due) {
        rx->storing = place_due(link, &rx->storing_place);
        if (!rx->storing_place.status && !rx->storing_place.is_indirect)
            return true;
        finish_storing(link, rx->storing->payload);
    }
    return false;
}

void link_store_held(struct link *link)
{
    const struct held *held = link->rx.storing;
    struct placement *placement = &link->rx.storing_place;
    placement->status = store(placement, held->frame.offset, held->payload, held->frame.length);
}

void link_finish_held(struct link *link)
{
    finish_storing(link, NULL);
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
    if (placement->held && !placement->status)
        hold(link, frame, placement, payload);
    else
        carry_out(link, frame, placement, payload);
    carry_out_due(link);
}
