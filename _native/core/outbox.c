/* A link's batch of outgoing frames. Headers and small payloads are gathered in one buffer; large
 * payloads stay where they are, and are copied only if their memory is wanted back early. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "session.h"

#define BUFFER_BYTES (5 * (INLINE_PAYLOAD + sizeof(struct frame)))
/* Enough for one system call to pay, little enough for a small frame not to wait long. */
#define BATCH_BYTES (16 * INLINE_PAYLOAD)

bool outbox_init(struct outbox *outbox)
{
    outbox->buffer = malloc(BUFFER_BYTES);
    return outbox->buffer != NULL;
}

bool outbox_has_room(const struct link *link)
{
    const struct outbox *outbox = &link->outbox;
    return outbox->used + sizeof(struct frame) + INLINE_PAYLOAD <= BUFFER_BYTES &&
           outbox->count + 2 <= MAX_PIECES &&
           outbox->nbytes < larger(BATCH_BYTES, link->stripe_bytes);
}

static void add_piece(struct outbox *outbox, struct piece piece, struct piece_owner owner)
{
    outbox->pieces[outbox->count] = piece;
    outbox->owners[outbox->count++] = owner;
    outbox->nbytes += piece.nbytes;
}

static uint8_t *reserve(struct outbox *outbox, size_t nbytes)
{
    uint8_t *start = outbox->buffer + outbox->used;
    struct piece *last = outbox->count ? &outbox->pieces[outbox->count - 1] : NULL;
    outbox->used += nbytes;
    if (last && !outbox->owners[outbox->count - 1].unsealed_header) {
        last->nbytes += nbytes;
        outbox->nbytes += nbytes;
    } else {
        add_piece(outbox, (struct piece){.data = start, .nbytes = nbytes}, (struct piece_owner){0});
    }
    return start;
}

static void seal(const struct link *link, uint8_t *header, const uint8_t *payload)
{
    struct frame frame;
    memcpy(&frame, header, sizeof frame);
    if (frame.flags & FLAG_CHECKED)
        frame.payload_crc = crc32c(0, payload, frame.length);
    frame.header_crc = frame_crc(&frame, link->traits.options.salt_out);
    memcpy(header, &frame, sizeof frame);
}

static void release_owner(struct link *link, struct piece_owner *owner)
{
    struct piece_owner former = *owner;
    *owner = (struct piece_owner){.unsealed_header = owner->unsealed_header};
    free(former.copy);
    if (former.op)
        op_let_go(link->session, former.op);
}

static void privatise(struct link *link, unsigned at)
{
    struct piece *piece = &link->outbox.pieces[at];
    uint8_t *copy = malloc(piece->nbytes);
    if (copy)
        memcpy(copy, piece->data, piece->nbytes);
    else
        link_fail(link, ENOMEM);
    *piece = (struct piece){.data = copy, .nbytes = piece->nbytes};
    release_owner(link, &link->outbox.owners[at]);
    link->outbox.owners[at].copy = copy;
}

void outbox_add(struct link *link, struct frame frame, const uint8_t *payload,
                struct piece_owner owner)
{
    struct outbox *outbox = &link->outbox;
    bool is_data = frame_carries_data(&frame);
    bool is_inline = frame.length <= INLINE_PAYLOAD;
    frame.magic = FRAME_MAGIC;
    if (frame.length && (!is_data || link->traits.options.checksum))
        frame.flags |= FLAG_CHECKED;
    link->stats.bytes_sent += is_data ? frame.length : 0;

    uint8_t *header = reserve(outbox, sizeof frame + (is_inline ? frame.length : 0));
    memcpy(header, &frame, sizeof frame);
    if (is_inline) {
        if (frame.length)
            memcpy(header + sizeof frame, payload, frame.length);
        seal(link, header, header + sizeof frame);
        free(owner.copy);
        return;
    }
    owner.unsealed_header = header;
    if (owner.op)
        owner.op->holds++;
    add_piece(outbox, (struct piece){payload, frame.length, extent_of(owner.op, owner.region)},
              owner);
    if (frame.flags & FLAG_CAREFUL)
        privatise(link, outbox->count - 1);
}

const struct piece *link_seal(struct link *link, unsigned *count)
{
    struct outbox *outbox = &link->outbox;
    for (unsigned at = outbox->first; at < outbox->count; at++) {
        if (outbox->owners[at].unsealed_header)
            seal(link, outbox->owners[at].unsealed_header, outbox->pieces[at].data);
        outbox->owners[at].unsealed_header = NULL;
    }
    *count = outbox->count - outbox->first;
    return &outbox->pieces[outbox->first];
}

bool link_sent(struct link *link, size_t nbytes, uint64_t now)
{
    struct outbox *outbox = &link->outbox;
    session_enter(link->session, now);
    outbox->busy = false;
    outbox->nbytes -= nbytes;
    while (nbytes) {
        struct piece *piece = &outbox->pieces[outbox->first];
        size_t taken = smaller(nbytes, piece->nbytes);
        piece->data += taken;
        piece->nbytes -= taken;
        nbytes -= taken;
        if (!piece->nbytes)
            release_owner(link, &outbox->owners[outbox->first++]);
    }
    /* An operation may have ended on another link while the rail was writing. */
    for (unsigned at = outbox->first; at < outbox->count; at++)
        if (outbox->owners[at].op && outbox->owners[at].op->state == OP_ENDED)
            privatise(link, at);
    if (!outbox->nbytes)
        outbox->used = outbox->first = outbox->count = 0;
    return !outbox->nbytes;
}

/* Stops using the memory of this operation or region, unless the rail is writing just now. */
void outbox_detach(struct link *link, const struct op *op, const struct region *region)
{
    struct outbox *outbox = &link->outbox;
    for (unsigned at = outbox->first; at < outbox->count && !outbox->busy; at++)
        if (op ? outbox->owners[at].op == op : outbox->owners[at].region == region)
            privatise(link, at);
}

void outbox_detach_all(struct link *link)
{
    struct outbox *outbox = &link->outbox;
    for (unsigned at = outbox->first; at < outbox->count; at++)
        if (outbox->owners[at].op || outbox->owners[at].region)
            privatise(link, at);
}

void outbox_destroy(struct link *link)
{
    struct outbox *outbox = &link->outbox;
    while (outbox->first < outbox->count)
        release_owner(link, &outbox->owners[outbox->first++]);
    free(outbox->buffer);
}
