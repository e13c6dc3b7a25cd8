/* A mailbox of aiotbrdma, as its user sees it: shared memory, loads and stores, and no system call.
 *
 * It has two rings of `slots` letters. Letters count from 0, and letter n uses slot n % slots of
 * each ring. To send, fill the slot's payload and then its descriptor, `flag` last. The engine then
 * stores the same into the peer's inbox, in the same order. One thread at a time may send, and one
 * receive. This header needs no library. */
#ifndef AIOTBRDMA_MAILBOX_H
#define AIOTBRDMA_MAILBOX_H

#include <stddef.h>
#include <stdint.h>

/* A GPU's compiler needs its own three. The loads and stores must have the whole system's scope. */
#ifndef TBR_MAILBOX_FUNCTION
#define TBR_MAILBOX_FUNCTION static inline
#define TBR_MAILBOX_ACQUIRE(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define TBR_MAILBOX_RELEASE(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#endif

#define TBR_MAILBOX_MAGIC UINT64_C(0x31584f424c49414d) /* "MAILBOX1", which is also its version */

enum tbr_mailbox_state {
    TBR_MAILBOX_WAITING = 0, /* for its peer. Letters may be posted already */
    TBR_MAILBOX_OPEN = 1,
    /* These are final. Letters that have arrived can still be received. */
    TBR_MAILBOX_CLOSED = 2,
    TBR_MAILBOX_PEER_GONE = 3,
    TBR_MAILBOX_BAD_DESCRIPTOR = 4
};

/* Each line of 64 bytes has one writer. */
struct tbr_mailbox_header {
    uint64_t magic, slots, slot_bytes, state, unused_a[4];
    uint64_t posted, unused_b[7]; /* the sender's count of its letters */
    uint64_t sent, unused_c[7]; /* how many are in the peer's inbox, so that their slots are free */
    uint64_t received, unused_d[7]; /* the receiver's count of the letters that it is done with */
};

/* A ring is `slots` descriptors, then as many payloads. The outbox follows the header. */
struct tbr_letter {
    uint64_t tag; /* the user's */
    uint64_t nbytes;
    uint64_t flag; /* n + 1 once letter n is whole */
    uint64_t unused[5];
};

enum tbr_mailbox_ring { TBR_OUTBOX = 0, TBR_INBOX = 1 };

TBR_MAILBOX_FUNCTION uint64_t tbr_letter_offset(uint64_t slots, uint64_t slot_bytes, int ring,
                                                uint64_t n)
{
    return sizeof(struct tbr_mailbox_header) +
           (uint64_t)ring * slots * (sizeof(struct tbr_letter) + slot_bytes) +
           n % slots * sizeof(struct tbr_letter);
}

TBR_MAILBOX_FUNCTION uint64_t tbr_payload_offset(uint64_t slots, uint64_t slot_bytes, int ring,
                                                 uint64_t n)
{
    return tbr_letter_offset(slots, slot_bytes, ring, 0) + slots * sizeof(struct tbr_letter) +
           n % slots * slot_bytes;
}

TBR_MAILBOX_FUNCTION struct tbr_letter *tbr_mailbox_letter(struct tbr_mailbox_header *box, int ring,
                                                           uint64_t n)
{
    char *letter = (char *)box + tbr_letter_offset(box->slots, box->slot_bytes, ring, n);
    return (struct tbr_letter *)(void *)letter;
}

TBR_MAILBOX_FUNCTION int tbr_mailbox_has_ended(struct tbr_mailbox_header *box)
{
    return TBR_MAILBOX_ACQUIRE(&box->state) > TBR_MAILBOX_OPEN;
}

/* Where the next letter's payload goes, or NULL while the outbox is full. */
TBR_MAILBOX_FUNCTION void *tbr_mailbox_reserve(struct tbr_mailbox_header *box)
{
    if (box->posted - TBR_MAILBOX_ACQUIRE(&box->sent) >= box->slots)
        return NULL;
    return (char *)box + tbr_payload_offset(box->slots, box->slot_bytes, TBR_OUTBOX, box->posted);
}

TBR_MAILBOX_FUNCTION void tbr_mailbox_post(struct tbr_mailbox_header *box, uint64_t tag,
                                           uint64_t nbytes)
{
    struct tbr_letter *letter = tbr_mailbox_letter(box, TBR_OUTBOX, box->posted);
    letter->tag = tag;
    letter->nbytes = nbytes;
    TBR_MAILBOX_RELEASE(&letter->flag, ++box->posted);
}

/* The next letter's payload, or NULL while there is none. */
TBR_MAILBOX_FUNCTION const void *tbr_mailbox_peek(struct tbr_mailbox_header *box, uint64_t *tag,
                                                  uint64_t *nbytes)
{
    struct tbr_letter *letter = tbr_mailbox_letter(box, TBR_INBOX, box->received);
    if (TBR_MAILBOX_ACQUIRE(&letter->flag) != box->received + 1)
        return NULL;
    /* A peer wrote it, so it is read once and not trusted. */
    uint64_t claimed = TBR_MAILBOX_ACQUIRE(&letter->nbytes);
    *nbytes = claimed < box->slot_bytes ? claimed : box->slot_bytes;
    *tag = letter->tag;
    return (char *)box + tbr_payload_offset(box->slots, box->slot_bytes, TBR_INBOX, box->received);
}

/* Gives that letter's slot back to the peer. */
TBR_MAILBOX_FUNCTION void tbr_mailbox_release(struct tbr_mailbox_header *box)
{
    TBR_MAILBOX_RELEASE(&box->received, box->received + 1);
}

#endif
