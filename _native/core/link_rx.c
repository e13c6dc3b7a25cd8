/* Turning a rail's bytes into frames. A large payload goes straight to its place, and is verified
 * there, unless a program watches that place. Any other frame is gathered whole in the link's
 * buffer, and verified before it is used. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "session.h"

/* What is read past a frame may be the start of a large payload, and must then be copied. So the
 * lookahead is short after a large frame, and grows while frames are small. */
#define LEAST_LOOKAHEAD (2 * sizeof(struct frame) + 2 * sizeof(struct ack) + INLINE_PAYLOAD / 32)
#define BUFFER_BYTES (4 * INLINE_PAYLOAD + LEAST_LOOKAHEAD)

bool link_rx_init(struct link_rx *rx)
{
    rx->capacity = BUFFER_BYTES;
    rx->lookahead = LEAST_LOOKAHEAD;
    rx->buffer = malloc(rx->capacity);
    return rx->buffer != NULL;
}

/* ---- One writer for each stripe ---- */

void placement_release(struct placement *placement)
{
    assert(!placement->message || placement->message->writers);
    if (placement->claim)
        *placement->claim = NULL;
    if (placement->message)
        placement->message->writers--;
    held_free(placement->held);
    *placement = (struct placement){.status = placement->status};
}

/* Discards the rest of the payload that the link is storing, so that the stripe is asked for again.
 * The link must not be reading now. */
void link_rx_divert(struct link *link)
{
    assert(!link->rx.busy);
    placement_release(&link->rx.placement);
    link->rx.placement.status = RETRY_BUSY;
}

/* Makes the link the stripe's writer. A later attempt displaces one whose rail may have stalled. */
bool placement_claim(struct link *link, const struct frame *frame, struct link **claim,
                     struct placement *placement)
{
    struct link *rival = *claim;
    if (rival) {
        if (rival->rx.busy || (int8_t)(frame->attempt - rival->rx.frame.attempt) <= 0) {
            placement->status = RETRY_BUSY;
            return false;
        }
        link_rx_divert(rival);
    }
    placement->claim = claim;
    *claim = link;
    return true;
}

/* ---- Answers to our stripes ---- */

static bool is_answer(int status)
{
    return status <= TBR_CANCELLED || (status >= RETRY_DAMAGED && status <= STRIPE_HELD);
}

static void place_answer(struct link *link, const struct frame *frame, struct placement *placement)
{
    struct stripe *stripe = stripe_find(link->session, frame->sequence);
    placement->status = RETRY_BUSY;
    if (!stripe || stripe->frame.type == FRAME_READ_DONE)
        return;
    if (stripe->frame.type != FRAME_READ || !is_answer(frame->status) ||
        frame->status == TBR_CANCELLED || frame->status == STRIPE_HELD ||
        frame->length != (frame->status ? 0 : stripe->nbytes)) {
        session_fail(link->session, TBR_PEER_FAULTY);
    } else if (placement_claim(link, frame, &stripe->writer, placement)) {
        placement->status = frame->status;
        placement->target = stripe->data;
        placement->runs = stripe->runs;
        placement->read = stripe;
    }
}

static void finish_answer(struct link *link, const struct frame *frame, struct placement *placement,
                          const uint8_t *payload)
{
    struct stripe *stripe = stripe_find(link->session, frame->sequence);
    if (!placement->status && payload) {
        struct space space = space_of(placement->read);
        bool in_order = (placement->read->op->request.flags & TBR_WATCHED) && !space.runs;
        if (in_order ? !try_store_in_order(placement->target, payload, frame->length)
                     : !try_space_store(&space, 0, payload, frame->length))
            placement->status = TBR_FAULT;
    }
    link->stats.bytes_received += frame->length;
    placement_release(placement);
    liveness_answered(link);
    if (stripe && stripe->frame.type == FRAME_READ)
        stripe_answered(link, stripe, frame->attempt, placement->status, 0);
}

static bool take_ack(struct link *link, const struct ack *ack)
{
    if (!is_answer(ack->status))
        return false;
    for (unsigned at = 0; at < ack->count; at++) {
        struct stripe *stripe = stripe_find(link->session, ack->sequence + at);
        if (!stripe)
            continue;
        const struct frame *frame = &stripe->frame;
        bool may_be_void = !stripe->op || stripe->op->status ||
                           (frame->type == FRAME_MESSAGE && (frame->flags & FLAG_NEEDS_SUCCESS));
        if (frame->type == FRAME_READ || (ack->status == TBR_CANCELLED && !may_be_void) ||
            (ack->status == STRIPE_HELD && !stripe->frame.after))
            return false;
        stripe_answered(link, stripe, ack->attempt, ack->status, ack->value);
    }
    return true;
}

static void take_acks(struct link *link, const struct frame *frame, const uint8_t *payload)
{
    liveness_answered(link);
    for (size_t at = 0; at + sizeof(struct ack) <= frame->length; at += sizeof(struct ack)) {
        struct ack ack;
        memcpy(&ack, payload + at, sizeof ack);
        if (!take_ack(link, &ack))
            session_fail(link->session, TBR_PEER_FAULTY);
    }
}

/* ---- Frames ---- */

/* The read or the receive whose buffer is the target, if any is. */
static const struct op *op_of(const struct placement *placement)
{
    if (placement->message)
        return placement->message->receive;
    return placement->read ? placement->read->op : NULL;
}

static void refuse_store(struct placement *placement)
{
    /* A stripe gets its final status only in its turn. */
    placement->status = placement->held ? RETRY_BUSY : TBR_FAULT;
    if (placement->message)
        message_refuse(placement->message);
}

static void place(struct link *link, const struct frame *frame, struct placement *placement)
{
    *placement = (struct placement){0};
    if (link->parting || link->session->end_status)
        placement->status = RETRY_BUSY;
    else if (frame->type == FRAME_ANSWER)
        place_answer(link, frame, placement);
    else
        target_place(link, frame, placement);
}

/* Carries out a frame that has arrived whole. Without `payload`, that is in its place already. */
static void finish(struct link *link, const struct frame *frame, struct placement *placement,
                   const uint8_t *payload)
{
    if (link->parting || link->session->end_status)
        placement_release(placement);
    else if (frame->type == FRAME_ANSWER)
        finish_answer(link, frame, placement, payload);
    else
        target_finish(link, frame, placement, payload);
}

static void take_whole(struct link *link, const struct frame *frame, const uint8_t *payload)
{
    bool intact = !link->rx.spoiled && (!(frame->flags & FLAG_CHECKED) ||
                                        crc32c(0, payload, frame->length) == frame->payload_crc);
    link->rx.spoiled = false;
    if (frame->type >= FRAME_FIRST_STRIPE || frame->type == FRAME_ANSWER) {
        struct placement placement = {.status = RETRY_DAMAGED};
        if (intact)
            place(link, frame, &placement);
        finish(link, frame, &placement, payload);
    } else if (frame->type == FRAME_BYE) {
        link_take_bye(link, frame);
    } else if (link->parting || !intact) {
        return;
    } else if (frame->type == FRAME_ACK) {
        take_acks(link, frame, payload);
    } else if (frame->type == FRAME_ROWS) {
        rows_take(link, frame, payload);
    } else if (frame->type == FRAME_PING) {
        link->session->peer_is_closing |= (frame->flags & FLAG_CLOSING) != 0;
        link_answer(link, frame, TBR_OK);
    } else if (frame->type == FRAME_PONG) {
        liveness_take_pong(link, frame);
    }
}

static bool goes_direct(struct link *link, const struct frame *frame)
{
    if (frame->length <= INLINE_PAYLOAD || (frame->flags & FLAG_BOUNCE))
        return false;
    if (frame->type != FRAME_WRITE)
        return frame->type == FRAME_ANSWER || frame->type == FRAME_MESSAGE;
    return frame->flags & FLAG_ROWS ? rows_go_direct(link, frame)
                                    : !write_spans_parts(link->session, frame);
}

/* Where the rest of the payload goes. */
static struct space next_space(const struct link_rx *rx)
{
    const struct placement *placement = &rx->placement;
    size_t done = rx->frame.length - rx->remaining;
    if (rx->is_staged && !placement->status)
        return (struct space){.data = rx->stage + done, .nbytes = rx->remaining};
    struct space space = {.nbytes = rx->remaining,
                          .extent = extent_of(op_of(placement), placement->region)};
    if (!placement->status && op_of(placement)) {
        uint64_t cursor = placement->read ? placement->read->cursor : rx->frame.offset;
        space =
            space_in(op_of(placement), &placement->runs, placement->target, cursor, rx->remaining);
        if (space.runs)
            space.skipped += done;
        else
            space.data += done;
    } else if (!placement->status && placement->rows) {
        space.data = placement->region->memory;
        space.rows = placement->rows;
        space.skipped = done;
    } else if (!placement->status && placement->target) {
        space.data = placement->target + done;
    }
    return space;
}

static void advance_direct(struct link *link, size_t nbytes)
{
    assert(nbytes <= link->rx.remaining);
    struct link_rx *rx = &link->rx;
    rx->remaining -= nbytes;
    if (rx->remaining)
        return;
    bool checked = rx->frame.flags & FLAG_CHECKED;
    if (!rx->placement.status && (rx->spoiled || (checked && rx->crc != rx->frame.payload_crc)))
        rx->placement.status = RETRY_DAMAGED;
    if (rx->outcome == STORE_REFUSED)
        refuse_store(&rx->placement);
    const uint8_t *unstored = rx->is_staged && rx->outcome == UNSTORED ? rx->stage : NULL;
    rx->spoiled = false;
    rx->outcome = UNSTORED;
    finish(link, &rx->frame, &rx->placement, unstored);
}

/* Whether the payload must pass through private memory. A rail stores in any order, and before the
 * checksum is known. Only writes promise an order. */
static bool needs_stage(const struct link *link, const struct frame *frame,
                        const struct placement *placement)
{
    size_t runs = placement->runs.count;
    if (runs > 1 && (runs > MOST_ROWS || !link_scatters(link, frame->length / runs)))
        return true;
    const struct stripe *read = placement->read;
    if (!read)
        return placement->is_watched;
    return (read->op->request.flags & TBR_WATCHED) && (frame->flags & FLAG_CHECKED);
}

static void begin_direct(struct link *link, const struct frame *frame)
{
    struct link_rx *rx = &link->rx;
    rx->frame = *frame;
    rx->remaining = frame->length;
    rx->lookahead = LEAST_LOOKAHEAD;
    rx->crc = 0;
    place(link, frame, &rx->placement);
    /* Its region was mapped anew a moment ago. */
    if (rx->placement.is_indirect)
        link_rx_divert(link);
    rx->is_staged = !rx->placement.status && needs_stage(link, frame, &rx->placement);
    if (rx->is_staged && !rx->stage && !(rx->stage = malloc(TBR_MAX_STRIPE))) {
        link_rx_divert(link);
        link_fail(link, ENOMEM);
    }
    const uint8_t *early = rx->buffer + rx->start;
    size_t nbytes = smaller(rx->end - rx->start, frame->length);
    struct space space = next_space(rx);
    if (space.data && !try_space_store(&space, 0, early, nbytes))
        refuse_store(&rx->placement);
    else if (space.data && (frame->flags & FLAG_CHECKED))
        rx->crc = crc32c(0, early, nbytes);
    rx->start += nbytes;
    advance_direct(link, nbytes);
}

static bool is_header(const struct link *link, const struct frame *frame)
{
    return frame->magic == FRAME_MAGIC && frame->length <= TBR_MAX_STRIPE &&
           frame->header_crc == frame_crc(frame, link->traits.options.salt_in);
}

static void skip_to_magic(struct link_rx *rx)
{
    const uint8_t *from = rx->buffer + rx->start + 1;
    const uint8_t *found = memchr(from, FRAME_MAGIC & 0xff, rx->end - rx->start - 1);
    rx->start = found ? (size_t)(found - rx->buffer) : rx->end;
    rx->lookahead = BUFFER_BYTES;
}

/* A frame that has lost bytes would swallow all that follows, the sender's probes included. So a
 * probe at the very end of what has arrived ends the frame that it seems to be part of. */
static void end_frame_at_probe(struct link *link, const uint8_t *arrived, size_t nbytes)
{
    struct link_rx *rx = &link->rx;
    struct frame probe;
    if (!link->traits.lossy || !arrived || nbytes < sizeof probe ||
        !try_copy(&probe, arrived + nbytes - sizeof probe, sizeof probe))
        return;
    if (probe.length || probe.type >= FRAME_FIRST_STRIPE || !is_header(link, &probe))
        return;
    if (rx->remaining) {
        rx->spoiled = true;
        advance_direct(link, rx->remaining);
    }
    rx->start = rx->end;
    rx->shortfall = 0;
    take_whole(link, &probe, NULL);
}

/* Takes one frame from the buffer. Returns false when it needs more bytes. */
static bool parse_frame(struct link *link)
{
    struct link_rx *rx = &link->rx;
    size_t available = rx->end - rx->start;
    struct frame frame;
    rx->shortfall = 0;
    if (available < sizeof frame)
        return false;
    memcpy(&frame, rx->buffer + rx->start, sizeof frame);
    if (!is_header(link, &frame)) {
        if (link->traits.lossy)
            skip_to_magic(rx);
        else
            link_fail(link, EBADMSG);
        return link->traits.lossy;
    }
    if (goes_direct(link, &frame)) {
        rx->start += sizeof frame;
        begin_direct(link, &frame);
    } else if (available < sizeof frame + frame.length) {
        rx->shortfall = sizeof frame + frame.length - available;
        return false;
    } else {
        const uint8_t *payload = rx->buffer + rx->start + sizeof frame;
        rx->start += sizeof frame + frame.length;
        take_whole(link, &frame, payload);
    }
    return true;
}

/* ---- The host's calls ---- */

static void make_room(struct link *link)
{
    struct link_rx *rx = &link->rx;
    rx->end -= rx->start;
    memmove(rx->buffer, rx->buffer + rx->start, rx->end);
    rx->start = 0;
    size_t needed = larger(rx->end + rx->shortfall + LEAST_LOOKAHEAD, BUFFER_BYTES);
    if (needed > rx->capacity) {
        uint8_t *buffer = realloc(rx->buffer, needed);
        if (!buffer) {
            link_fail(link, ENOMEM);
            return;
        }
        rx->buffer = buffer;
        rx->capacity = needed;
    }
}

static uint8_t *destination_of(const struct placement *placement)
{
    bool is_scattered = placement->rows || placement->runs.count > 1;
    return placement->status || is_scattered ? NULL : placement->target;
}

unsigned link_expect(struct link *link, struct space spaces[2])
{
    assert(!link->rx.busy || link->rx.remaining);
    assert(link->rx.start <= link->rx.end && link->rx.end <= link->rx.capacity);
    struct link_rx *rx = &link->rx;
    unsigned count = 0;
    rx->busy = true;
    rx->arriving = rx->remaining ? next_space(rx) : (struct space){0};
    rx->destination = rx->remaining && rx->is_staged ? destination_of(&rx->placement) : NULL;
    /* Even what is discarded must be looked at, for end_frame_at_probe. */
    if (rx->remaining && !rx->arriving.data && link->traits.lossy) {
        spaces[0] = rx->arriving =
            (struct space){.data = rx->buffer, .nbytes = smaller(rx->remaining, rx->capacity)};
        return 1;
    }
    if (rx->remaining)
        spaces[count++] = rx->arriving;
    size_t room = smaller(rx->capacity - rx->end, rx->shortfall + rx->lookahead);
    spaces[count++] = (struct space){.data = rx->buffer + rx->end, .nbytes = room};
    return count;
}

void link_digest(struct link *link, size_t nbytes, bool spoiled)
{
    struct link_rx *rx = &link->rx;
    rx->spoiled |= spoiled;
    if (nbytes && rx->arriving.data && (rx->frame.flags & FLAG_CHECKED))
        rx->spoiled |= !try_space_crc(&rx->arriving, smaller(nbytes, rx->remaining), &rx->crc);
    bool is_intact =
        !rx->spoiled && (!(rx->frame.flags & FLAG_CHECKED) || rx->crc == rx->frame.payload_crc);
    /* Here the copy holds up no other rail. */
    if (rx->destination && nbytes >= rx->remaining && is_intact)
        rx->outcome = try_store_in_order(rx->destination, rx->stage, rx->frame.length)
                          ? STORED
                          : STORE_REFUSED;
}

/* A rail that could not load is left in the middle of a frame, and must be dialled again. */
void link_meet_fault(struct link *link, bool in_storing)
{
    link->session->has_met_fault = true;
    if (in_storing)
        refuse_store(&link->rx.placement);
    else
        link_fail(link, EFAULT);
}

void link_received_part(struct link *link, size_t nbytes, uint64_t now)
{
    assert(link->rx.busy && nbytes < link->rx.remaining);
    link->rx.remaining -= nbytes;
    if (nbytes) {
        session_enter(link->session, now);
        link->session->heard_at = link->session->now;
    }
}

void link_received(struct link *link, size_t nbytes, uint64_t now)
{
    struct session *session = link->session;
    struct link_rx *rx = &link->rx;
    rx->busy = false;
    if (!nbytes)
        return;
    session_enter(session, now);
    session->heard_at = session->now;
    link->probes = 0;
    size_t direct = smaller(nbytes, rx->remaining);
    rx->end += nbytes - direct;
    assert(rx->end <= rx->capacity);
    if (direct)
        advance_direct(link, direct);
    else if (nbytes >= rx->shortfall + rx->lookahead)
        rx->lookahead = smaller(16 * rx->lookahead, BUFFER_BYTES);
    if (rx->remaining)
        end_frame_at_probe(link, rx->arriving.data, direct);
    while (!rx->remaining && !link->failed && parse_frame(link)) {
    }
    if (rx->shortfall)
        end_frame_at_probe(link, rx->buffer + rx->start, rx->end - rx->start);
    make_room(link);
    session_advance(session);
}
