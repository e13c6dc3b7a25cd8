/* A link's batch of outgoing frames. Headers and small payloads are gathered in one buffer; large
 * payloads stay where they are, and are copied only if their memory is wanted back early. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "session.h"

#define LARGEST_INLINE (sizeof(struct frame) + INLINE_PAYLOAD)
#define LARGEST_ROWS (sizeof(struct frame) + MOST_ROWS * sizeof(uint64_t))
#define BUFFER_BYTES (5 * LARGEST_INLINE + LARGEST_ROWS)
/* Enough for one system call to pay, little enough for a small frame not to wait long. */
#define BATCH_BYTES (16 * INLINE_PAYLOAD)

bool link_tx_init(struct link_tx *tx)
{
    tx->buffer = malloc(BUFFER_BYTES);
    return tx->buffer != NULL;
}

bool link_tx_has_room(const struct link *link)
{
    const struct link_tx *tx = &link->tx;
    return tx->used + LARGEST_ROWS + LARGEST_INLINE <= BUFFER_BYTES &&
           tx->count + 2 <= MAX_PIECES && tx->nbytes < larger(BATCH_BYTES, link->stripe_bytes);
}

static void add_piece(struct link_tx *tx, struct piece piece, struct piece_owner owner)
{
    assert(tx->count < MAX_PIECES);
    tx->pieces[tx->count] = piece;
    tx->owners[tx->count++] = owner;
    tx->nbytes += piece.nbytes;
}

static uint8_t *reserve(struct link_tx *tx, size_t nbytes)
{
    assert(tx->used + nbytes <= BUFFER_BYTES);
    uint8_t *start = tx->buffer + tx->used;
    struct piece *last = tx->count ? &tx->pieces[tx->count - 1] : NULL;
    tx->used += nbytes;
    if (last && !tx->owners[tx->count - 1].unsealed_header) {
        last->nbytes += nbytes;
        tx->nbytes += nbytes;
    } else {
        add_piece(tx, (struct piece){.data = start, .nbytes = nbytes}, (struct piece_owner){0});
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
    assert(!link->tx.busy);
    struct piece *piece = &link->tx.pieces[at];
    uint8_t *copy = malloc(piece->nbytes);
    if (copy)
        memcpy(copy, piece->data, piece->nbytes);
    else
        link_fail(link, ENOMEM);
    *piece = (struct piece){.data = copy, .nbytes = piece->nbytes};
    release_owner(link, &link->tx.owners[at]);
    link->tx.owners[at].copy = copy;
}

void link_tx_add(struct link *link, struct frame frame, const uint8_t *payload,
                 struct piece_owner owner)
{
    struct link_tx *tx = &link->tx;
    bool is_data = frame_carries_data(&frame);
    bool is_inline = frame.length <= INLINE_PAYLOAD;
    frame.magic = FRAME_MAGIC;
    if (frame.length && (!is_data || link->traits.options.checksum))
        frame.flags |= FLAG_CHECKED;
    link->stats.bytes_sent += is_data ? frame.length : 0;

    uint8_t *header = reserve(tx, sizeof frame + (is_inline ? frame.length : 0));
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
    add_piece(tx, (struct piece){payload, frame.length, owner.extent}, owner);
    if (frame.flags & FLAG_CAREFUL)
        privatise(link, tx->count - 1);
}

const struct piece *link_seal(struct link *link, unsigned *count)
{
    struct link_tx *tx = &link->tx;
    for (unsigned at = tx->first; at < tx->count; at++) {
        if (tx->owners[at].unsealed_header)
            seal(link, tx->owners[at].unsealed_header, tx->pieces[at].data);
        tx->owners[at].unsealed_header = NULL;
    }
    *count = tx->count - tx->first;
    return &tx->pieces[tx->first];
}

bool link_sent(struct link *link, size_t nbytes, uint64_t now)
{
    assert(link->tx.busy && nbytes <= link->tx.nbytes);
    struct link_tx *tx = &link->tx;
    session_enter(link->session, now);
    tx->busy = false;
    tx->nbytes -= nbytes;
    while (nbytes) {
        struct piece *piece = &tx->pieces[tx->first];
        size_t taken = smaller(nbytes, piece->nbytes);
        piece->data += taken;
        piece->nbytes -= taken;
        nbytes -= taken;
        if (!piece->nbytes)
            release_owner(link, &tx->owners[tx->first++]);
    }
    /* An operation may have ended on another link while the rail was writing. */
    for (unsigned at = tx->first; at < tx->count; at++)
        if (tx->owners[at].op && tx->owners[at].op->state == OP_ENDED)
            privatise(link, at);
    if (!tx->nbytes)
        tx->used = tx->first = tx->count = 0;
    return !tx->nbytes;
}

/* Stops using the memory of this operation or region, unless the rail is writing just now. */
void link_tx_detach(struct link *link, const struct op *op, const struct region *region)
{
    struct link_tx *tx = &link->tx;
    for (unsigned at = tx->first; at < tx->count && !tx->busy; at++)
        if (op ? tx->owners[at].op == op : tx->owners[at].region == region)
            privatise(link, at);
}

void link_tx_detach_all(struct link *link)
{
    struct link_tx *tx = &link->tx;
    for (unsigned at = tx->first; at < tx->count; at++)
        if (tx->owners[at].op || tx->owners[at].region)
            privatise(link, at);
}

void link_tx_destroy(struct link *link)
{
    struct link_tx *tx = &link->tx;
    while (tx->first < tx->count)
        release_owner(link, &tx->owners[tx->first++]);
    free(tx->buffer);
}
