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
/* A rail gathers narrower runs more slowly than a copy of ours does. */
#define NARROW_RUN (INLINE_PAYLOAD / 8)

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

static void seal(const struct link *link, uint8_t *header, uint32_t payload_crc)
{
    struct frame frame;
    memcpy(&frame, header, sizeof frame);
    frame.payload_crc = payload_crc;
    frame.header_crc = frame_crc(&frame, link->traits.options.salt_out);
    memcpy(header, &frame, sizeof frame);
}

static void release_owner(struct link *link, struct piece_owner *owner)
{
    struct piece_owner former = *owner;
    *owner = (struct piece_owner){.unsealed_header = owner->unsealed_header};
    free(former.copy);
    free(former.runs);
    if (former.op)
        op_let_go(link->session, former.op);
}

static void privatise(struct link *link, unsigned at)
{
    assert(!link->tx.busy);
    struct piece *piece = &link->tx.pieces[at];
    uint8_t *copy = malloc(piece->nbytes);
    if (!copy)
        link_fail(link, ENOMEM);
    else if (!try_piece_load(piece, copy, piece->nbytes))
        link_meet_fault(link, false);
    *piece = (struct piece){.data = copy, .nbytes = piece->nbytes};
    release_owner(link, &link->tx.owners[at]);
    link->tx.owners[at].copy = copy;
}

/* Copies a payload. With FLAG_BOUNCE, its source may be memory that bypasses the cache. */
static bool try_load(const struct frame *frame, const struct piece *piece, uint8_t *target)
{
    return (frame->flags & FLAG_BOUNCE) && !piece->runs
               ? try_copy_uncached(target, piece->data, piece->nbytes)
               : try_piece_load(piece, target, piece->nbytes);
}

static bool add_inline(struct link *link, const struct frame *frame, const struct piece *piece,
                       bool is_users)
{
    uint8_t *payload = link->tx.buffer + link->tx.used + sizeof *frame;
    if (!is_users)
        piece_load(piece, payload, piece->nbytes);
    else if (piece->nbytes && !try_load(frame, piece, payload))
        return false;
    uint8_t *header = reserve(&link->tx, sizeof *frame + piece->nbytes);
    memcpy(header, frame, sizeof *frame);
    seal(link, header, frame->flags & FLAG_CHECKED ? crc32c(0, payload, piece->nbytes) : 0);
    return true;
}

/* Adds a payload as its own piece. It probes first, since a fault in a write breaks the rail. */
static bool add_apart(struct link *link, const struct frame *frame, struct piece piece,
                      struct piece_owner owner)
{
    bool needs_gathering = piece.runs && !(link->traits.least_row_bytes &&
                                           piece.nbytes / piece.runs->count >= NARROW_RUN);
    uint8_t *copy = NULL;
    if ((needs_gathering || (frame->flags & FLAG_BOUNCE)) && !(copy = malloc(piece.nbytes)))
        link_fail(link, ENOMEM);
    if (copy ? !try_load(frame, &piece, copy)
             : !try_piece_probe(&piece, link->session->has_met_fault)) {
        free(copy);
        return false;
    }
    if (copy) {
        free(owner.runs);
        owner = (struct piece_owner){.copy = copy};
        piece = (struct piece){.data = copy, .nbytes = piece.nbytes};
    }
    owner.unsealed_header = memcpy(reserve(&link->tx, sizeof *frame), frame, sizeof *frame);
    if (owner.op)
        owner.op->holds++;
    add_piece(&link->tx, piece, owner);
    return true;
}

bool link_tx_add(struct link *link, struct frame frame, const uint8_t *payload,
                 struct piece_owner owner)
{
    bool is_data = frame_carries_data(&frame), is_inline = frame.length <= INLINE_PAYLOAD;
    frame.magic = FRAME_MAGIC;
    if (frame.length && (!is_data || link->traits.options.checksum))
        frame.flags |= FLAG_CHECKED;
    struct piece piece = {payload, frame.length, owner.extent,
                          owner.runs ? &owner.runs->runs : NULL, 0};
    bool is_added = is_inline ? add_inline(link, &frame, &piece, owner.op || owner.region)
                              : add_apart(link, &frame, piece, owner);
    if (is_inline || !is_added)
        free(owner.runs);
    link->stats.bytes_sent += is_data && is_added ? frame.length : 0;
    link->session->has_met_fault |= !is_added;
    return is_added;
}

const struct piece *link_seal(struct link *link, unsigned *count)
{
    struct link_tx *tx = &link->tx;
    *count = tx->count - tx->first;
    for (unsigned at = tx->first; at < tx->count; at++) {
        uint8_t *header = tx->owners[at].unsealed_header;
        struct space payload = space_of_piece(&tx->pieces[at]);
        uint32_t crc = 0;
        if (!header)
            continue;
        if ((header[offsetof(struct frame, flags)] & FLAG_CHECKED) &&
            !try_space_crc(&payload, payload.nbytes, &crc))
            return NULL;
        seal(link, header, crc);
        tx->owners[at].unsealed_header = NULL;
    }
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
        piece_skip(piece, taken);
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

/* Likewise for the answers to a read. Returns false if the rail is writing one. */
bool link_tx_detach_read(struct link *link, uint64_t sequence)
{
    struct link_tx *tx = &link->tx;
    for (unsigned at = tx->first; at < tx->count; at++) {
        if (!tx->owners[at].region || tx->owners[at].read != sequence)
            continue;
        if (tx->busy)
            return false;
        privatise(link, at);
    }
    return true;
}

/* Likewise for the answers to all reads through a gate. The session must be quiet. */
void link_tx_detach_gate(struct link *link, uint32_t gate)
{
    struct link_tx *tx = &link->tx;
    for (unsigned at = tx->first; at < tx->count; at++)
        if (tx->owners[at].region && tx->owners[at].key >> 32 == gate)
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
