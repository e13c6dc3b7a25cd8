/* Mailboxes: a queue pair whose requests come from descriptors in shared memory.
 *
 * Whoever maps that memory can store anything there. So all that steers a transfer is kept here,
 * and a descriptor is copied out before it is checked. The peer can write to the inbox alone, and
 * to the line after it, where it says how many letters it has received. */
#include "aiotbrdma_mailbox.h"
#include "device.h"

enum { CREDIT_LINE = 64 };

struct tbr_mailbox {
    struct list node;
    tbr_qp *qp;
    struct tbr_mailbox_header *header;
    uint64_t slots, slot_bytes;
    uint32_t lkey, key, peers_key;
    uint64_t started, finished; /* letters */
    uint64_t told;              /* the count of received letters that the peer knows */
    bool is_open, is_telling, has_ended;
};

uint64_t tbr_mailbox_size(uint32_t slots, uint32_t slot_bytes)
{
    return tbr_letter_offset(slots, slot_bytes, TBR_INBOX + 1, 0) + CREDIT_LINE;
}

static uint64_t letter_at(const tbr_mailbox *mailbox, int ring, uint64_t n)
{
    return tbr_letter_offset(mailbox->slots, mailbox->slot_bytes, ring, n);
}

static void *address_of(const tbr_mailbox *mailbox, uint64_t offset)
{
    return (uint8_t *)mailbox->header + offset;
}

tbr_mailbox *tbr_mailbox_new(tbr_qp *qp, void *memory, uint32_t slots, uint32_t slot_bytes,
                             uint32_t *key)
{
    tbr_mailbox *mailbox = malloc(sizeof *mailbox);
    if (!mailbox)
        return refuse_new(ENOMEM, "out of memory");
    *mailbox = (tbr_mailbox){.qp = qp, .header = memory, .slots = slots, .slot_bytes = slot_bytes};
    list_init(&mailbox->node);
    uint64_t nbytes = tbr_mailbox_size(slots, slot_bytes), inbox = letter_at(mailbox, TBR_INBOX, 0);
    for (int ring = TBR_OUTBOX; ring <= TBR_INBOX; ring++)
        memset(address_of(mailbox, letter_at(mailbox, ring, 0)), 0,
               slots * sizeof(struct tbr_letter));
    memset(address_of(mailbox, nbytes - CREDIT_LINE), 0, CREDIT_LINE);
    *mailbox->header = (struct tbr_mailbox_header){TBR_MAILBOX_MAGIC, slots, slot_bytes,
                                                   .state = TBR_MAILBOX_WAITING};
    /* Addresses are offsets into the mailbox, at both ends. */
    int error = tbr_mr_new(qp->pd, memory, inbox, 0, 0, false, &mailbox->lkey);
    if (!error &&
        (error = tbr_mr_new(qp->pd, address_of(mailbox, inbox), nbytes - inbox, inbox,
                            TBR_ACCESS_LOCAL_WRITE | TBR_ACCESS_REMOTE_WRITE, false, key)))
        tbr_mr_free(qp->pd, mailbox->lkey);
    if (error) {
        free(mailbox);
        errno = error;
        return NULL;
    }
    mailbox->key = *key;
    return mailbox;
}

void tbr_mailbox_start(tbr_mailbox *mailbox, uint32_t peers_key)
{
    tbr_device *device = mailbox->qp->device;
    device_lock(device);
    mailbox->peers_key = peers_key;
    list_append_once(&device->mailboxes, &mailbox->node);
    device_wake_by(device, 0);
    device_unlock(device);
}

static void end(tbr_mailbox *mailbox, enum tbr_mailbox_state state)
{
    if (mailbox->has_ended)
        return;
    mailbox->has_ended = true;
    list_remove(&mailbox->node);
    qp_fail(mailbox->qp, TBR_WC_SUCCESS);
    TBR_MAILBOX_RELEASE(&mailbox->header->state, state);
}

void tbr_mailbox_free(tbr_mailbox *mailbox)
{
    tbr_qp *qp = mailbox->qp;
    device_lock(qp->device);
    end(mailbox, TBR_MAILBOX_CLOSED);
    device_unlock(qp->device);
    tbr_mr_free(qp->pd, mailbox->lkey);
    tbr_mr_free(qp->pd, mailbox->key);
    free(mailbox);
}

/* Posts a write, which always fits: the queue has room for two a slot, and one more. */
static void write_to_peer(tbr_mailbox *mailbox, struct tbr_sge sge, uint64_t offset, uint32_t flags,
                          uint64_t wr_id)
{
    requester_post(mailbox->qp,
                   &(struct tbr_wr){wr_id, &sge, 1, TBR_WR_RDMA_WRITE, flags,
                                    .rkey = mailbox->peers_key, .remote_addr = offset});
}

static bool send_letter(tbr_mailbox *mailbox)
{
    uint64_t n = mailbox->started, slots = mailbox->slots, slot_bytes = mailbox->slot_bytes;
    struct tbr_letter *shared = address_of(mailbox, letter_at(mailbox, TBR_OUTBOX, n));
    uint64_t *peer_received = address_of(mailbox, letter_at(mailbox, TBR_INBOX + 1, 0));
    if (n - mailbox->finished >= slots || n - TBR_MAILBOX_ACQUIRE(peer_received) >= slots)
        return false;
    struct tbr_letter letter = {.flag = TBR_MAILBOX_ACQUIRE(&shared->flag)};
    if (letter.flag == (n < slots ? 0 : n + 1 - slots))
        return false;
    letter.tag = TBR_MAILBOX_ACQUIRE(&shared->tag);
    letter.nbytes = TBR_MAILBOX_ACQUIRE(&shared->nbytes);
    if (letter.flag != n + 1 || letter.nbytes > slot_bytes) {
        if (n == mailbox->finished)
            end(mailbox, TBR_MAILBOX_BAD_DESCRIPTOR);
        return false;
    }
    struct tbr_sge payload = {tbr_payload_offset(slots, slot_bytes, TBR_OUTBOX, n),
                              (uint32_t)letter.nbytes, mailbox->lkey};
    if (letter.nbytes)
        write_to_peer(mailbox, payload, tbr_payload_offset(slots, slot_bytes, TBR_INBOX, n), 0, 0);
    write_to_peer(
        mailbox, (struct tbr_sge){(uintptr_t)&letter, offsetof(struct tbr_letter, unused), 0},
        letter_at(mailbox, TBR_INBOX, n), TBR_SEND_INLINE | TBR_SEND_SIGNALED, ++mailbox->started);
    return true;
}

/* Tells the peer of free slots, along with a letter or when half of them are due. */
static bool return_slots(tbr_mailbox *mailbox, bool rides_along)
{
    uint64_t received = TBR_MAILBOX_ACQUIRE(&mailbox->header->received);
    if (mailbox->is_telling || received == mailbox->told ||
        (2 * (received - mailbox->told) < mailbox->slots && !rides_along))
        return false;
    mailbox->told = received;
    mailbox->is_telling = true;
    write_to_peer(mailbox, (struct tbr_sge){(uintptr_t)&received, sizeof received, 0},
                  letter_at(mailbox, TBR_INBOX + 1, 0), TBR_SEND_INLINE | TBR_SEND_SIGNALED, 0);
    return true;
}

static bool advance(tbr_mailbox *mailbox)
{
    tbr_qp *qp = mailbox->qp;
    for (struct tbr_wc completion; cq_take(qp->send_cq, 1, &completion) && !completion.status;) {
        if (completion.wr_id)
            TBR_MAILBOX_RELEASE(&mailbox->header->sent, mailbox->finished = completion.wr_id);
        else
            mailbox->is_telling = false;
    }
    if (!qp->generation || qp->is_unreachable || qp->partner.is_gone) {
        if (qp->requester.head == qp->requester.next)
            end(mailbox, TBR_MAILBOX_PEER_GONE);
        return false;
    }
    if (!qp->partner.generation)
        return false;
    if (!mailbox->is_open)
        TBR_MAILBOX_RELEASE(&mailbox->header->state, TBR_MAILBOX_OPEN);
    mailbox->is_open = true;
    bool moved = false;
    while (send_letter(mailbox))
        moved = true;
    return !mailbox->has_ended && (return_slots(mailbox, moved) || moved);
}

bool mailboxes_advance(tbr_device *device)
{
    bool moved = false;
    FOR_EACH (tbr_mailbox, mailbox, &device->mailboxes, node)
        moved |= advance(mailbox);
    return moved;
}

void mailboxes_close(tbr_device *device)
{
    FOR_EACH (tbr_mailbox, mailbox, &device->mailboxes, node)
        end(mailbox, TBR_MAILBOX_CLOSED);
}
