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
#define PREFETCHED_BYTES (2 * KIB)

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

/* The CPU cannot foresee where the next run begins, so each is fetched during the one before. */
static uint32_t crc_of(const struct piece *piece)
{
    if (!piece->runs)
        return crc32c(0, piece->data, piece->nbytes);
    uint32_t crc = 0;
    const struct tbr_run *run = piece->runs->first;
    for (uint64_t start = 0; start < piece->nbytes; start = run++->end) {
        if (run->end < piece->nbytes)
            for (size_t at = 0; at < smaller(run[1].end - run->end, PREFETCHED_BYTES); at += 64)
                __builtin_prefetch((const uint8_t *)run[1].memory + at);
        crc = crc32c(crc, run->memory, run->end - start);
    }
    return crc;
}

static void seal(const struct link *link, uint8_t *header, const struct piece *payload)
{
    struct frame frame;
    memcpy(&frame, header, sizeof frame);
    if (frame.flags & FLAG_CHECKED)
        frame.payload_crc = crc_of(payload);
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
    if (copy)
        piece_load(piece, copy, piece->nbytes);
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
    struct piece piece = {payload, frame.length, owner.extent,
                          owner.runs ? &owner.runs->runs : NULL, 0};
    if (is_inline) {
        piece_load(&piece, header + sizeof frame, frame.length);
        seal(link, header, &(struct piece){.data = header + sizeof frame, .nbytes = frame.length});
        free(owner.runs);
        return;
    }
    owner.unsealed_header = header;
    if (owner.op)
        owner.op->holds++;
    add_piece(tx, piece, owner);
    bool needs_gathering = piece.runs && !(link->traits.least_row_bytes &&
                                           frame.length / piece.runs->count >= NARROW_RUN);
    if (needs_gathering || (frame.flags & FLAG_CAREFUL))
        privatise(link, tx->count - 1);
}

const struct piece *link_seal(struct link *link, unsigned *count)
{
    struct link_tx *tx = &link->tx;
    for (unsigned at = tx->first; at < tx->count; at++) {
        if (tx->owners[at].unsealed_header)
            seal(link, tx->owners[at].unsealed_header, &tx->pieces[at]);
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
