/* Moving bytes on a queue pair. They travel by SEND, through a small registered pool. A large
 * payload is lent instead: the receiver's card fetches it by RDMA READ, straight to its place.
 * Every request is signalled and has one element, and none is inline, as the plainest devices ask.
 */
#include "verbs.h"

#ifdef HAS_VERBS_HEADERS
#include <errno.h>
#include <sched.h>
#include <string.h>

/* How long memory that is wanted back may stay in use, before the rail is broken to free it. */
#define PATIENCE (250 * MILLISECOND)
#define GOODBYE_PATIENCE (5 * MILLISECOND)
#define LEAST_PART (32 * KIB)
enum { SEND_ID = VERBS_SLOTS, READ_ID };

static struct verbs_rail *lock(tbr_rail *rail)
{
    struct verbs_rail *verbs = (struct verbs_rail *)(void *)rail;
    os_lock(&verbs->lock);
    return verbs;
}

static bool is_pulling(const struct verbs_rail *verbs)
{
    return verbs->pull.landed != verbs->pull.nbytes;
}

static ssize_t unlock(struct verbs_rail *verbs, ssize_t outcome)
{
    if (verbs->error && outcome == 0)
        outcome = -verbs->error;
    bool awaits_card = is_pulling(verbs) && verbs->pull.landed == verbs->pull.taken;
    verbs->rail.holds_input = verbs->error || (verbs->arrived != verbs->consumed && !awaits_card);
    pthread_mutex_unlock(&verbs->lock);
    return outcome;
}

static void fail(struct verbs_rail *verbs, int error)
{
    if (!verbs->error)
        verbs->error = error;
}

/* ---- Requests and completions ---- */

void verbs_post_receive(struct verbs_rail *verbs, uint32_t slot)
{
    struct ibv_sge part = {(uintptr_t)&verbs->pool->receives[slot], VERBS_SLOT_BYTES,
                           verbs->pool_mr->lkey};
    struct ibv_recv_wr request = {.wr_id = slot, .sg_list = &part, .num_sge = 1}, *refused;
    if (!verbs->error && ibv_post_recv(verbs->pair, &request, &refused))
        fail(verbs, EIO);
}

static void post(struct verbs_rail *verbs, struct ibv_send_wr request, struct ibv_sge part)
{
    struct ibv_send_wr *refused;
    request.sg_list = &part;
    request.num_sge = 1;
    request.send_flags = IBV_SEND_SIGNALED;
    if (!verbs->error && ibv_post_send(verbs->pair, &request, &refused))
        fail(verbs, EIO);
}

static struct verbs_slot *free_slot(struct verbs_rail *verbs)
{
    if (verbs->error || !verbs->may_send || verbs->posted - verbs->completed == VERBS_SLOTS)
        return NULL;
    struct verbs_slot *slot = &verbs->pool->sends[verbs->posted % VERBS_SLOTS];
    slot->header = (struct verbs_header){0};
    return slot;
}

static void send_slot(struct verbs_rail *verbs, struct verbs_slot *slot, size_t nbytes)
{
    slot->header.consumed = verbs->announced = verbs->consumed;
    verbs->owes_note = false;
    verbs->posted++;
    post(verbs, (struct ibv_send_wr){.wr_id = SEND_ID, .opcode = IBV_WR_SEND},
         (struct ibv_sge){(uintptr_t)slot, (uint32_t)(sizeof slot->header + nbytes),
                          verbs->pool_mr->lkey});
}

static void send_note_if_owed(struct verbs_rail *verbs)
{
    struct verbs_slot *slot = verbs->owes_note ? free_slot(verbs) : NULL;
    if (slot)
        send_slot(verbs, slot, 0);
}

static void take_arrival(struct verbs_rail *verbs, uint32_t slot, uint32_t length)
{
    const struct verbs_header *header = &verbs->pool->receives[slot].header;
    uint32_t nbytes = header->loan_bytes ? header->loan_bytes : length - (uint32_t)sizeof *header;
    if (length < sizeof *header || nbytes > TBR_MAX_STRIPE ||
        header->consumed - verbs->consumed_by_peer > verbs->sent - verbs->consumed_by_peer ||
        (nbytes && verbs->arrived - verbs->consumed == VERBS_CREDITS)) {
        fail(verbs, EPROTO);
        return;
    }
    verbs->may_send = true;
    verbs->consumed_by_peer = header->consumed;
    if (nbytes)
        verbs->arrivals[verbs->arrived++ % VERBS_CREDITS] = (struct arrival){slot, nbytes};
    else
        verbs_post_receive(verbs, slot);
}

static void reap(struct verbs_rail *verbs)
{
    struct ibv_wc completions[VERBS_REQUESTS];
    int count = ibv_poll_cq(verbs->queue, sizeof completions / sizeof *completions, completions);
    if (count < 0)
        fail(verbs, EIO);
    for (const struct ibv_wc *next = completions; count > 0; next++, count--) {
        if (next->status)
            fail(verbs, next->status == IBV_WC_RETRY_EXC_ERR ? ETIMEDOUT : EIO);
        else if (next->wr_id == SEND_ID)
            verbs->completed++;
        else if (next->wr_id == READ_ID)
            verbs->pull.landed =
                smaller(verbs->pull.landed + verbs->pull.part_bytes, verbs->pull.nbytes);
        else if (!verbs->error)
            take_arrival(verbs, (uint32_t)next->wr_id, next->byte_len);
    }
    send_note_if_owed(verbs);
}

/* A socket sends what it holds after it is closed, but a queue pair does not. */
void verbs_let_goodbye_leave(struct verbs_rail *verbs)
{
    for (uint64_t began = os_now();
         verbs->posted != verbs->completed && !verbs->error && os_now() - began < GOODBYE_PATIENCE;
         sched_yield())
        reap(verbs);
}

/* ---- Writing ---- */

struct cursor {
    const struct piece *piece, *end;
    size_t within;
};

static struct registration *lendable(struct verbs_rail *verbs, const struct cursor *cursor)
{
    const struct piece *piece = cursor->piece;
    return cursor->within
               ? NULL
               : verbs_registration(verbs, &piece->extent, piece->data, piece->nbytes, true);
}

static ssize_t send_message(struct verbs_rail *verbs, struct verbs_slot *slot,
                            struct cursor *cursor)
{
    struct registration *source = lendable(verbs, cursor);
    size_t copied = 0;
    if (source) {
        slot->header.loan_address = (uintptr_t)cursor->piece->data;
        slot->header.loan_bytes = (uint32_t)cursor->piece++->nbytes;
        slot->header.loan_key = source->mr->rkey;
        source->lent_until = verbs->sent + 1;
    }
    while (!source && copied < sizeof slot->bytes && cursor->piece != cursor->end &&
           !(copied && lendable(verbs, cursor))) {
        size_t nbytes =
            smaller(cursor->piece->nbytes - cursor->within, sizeof slot->bytes - copied);
        if (!try_copy(slot->bytes + copied, cursor->piece->data + cursor->within, nbytes))
            return -EFAULT;
        copied += nbytes;
        if ((cursor->within += nbytes) == cursor->piece->nbytes)
            *cursor = (struct cursor){cursor->piece + 1, cursor->end, 0};
    }
    verbs->loans[verbs->sent++ % VERBS_CREDITS] = slot->header.loan_address;
    send_slot(verbs, slot, copied);
    return (ssize_t)(copied + slot->header.loan_bytes);
}

static ssize_t verbs_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    struct verbs_rail *verbs = lock(rail);
    struct cursor cursor = {pieces, pieces + count, 0};
    ssize_t total = 0;
    for (unsigned at = 0; at < count; at++)
        verbs_register(verbs, &pieces[at].extent, pieces[at].data, pieces[at].nbytes, true);
    for (bool asked_for_room = false; cursor.piece != cursor.end;) {
        struct verbs_slot *slot =
            verbs->sent - verbs->consumed_by_peer < VERBS_CREDITS ? free_slot(verbs) : NULL;
        if (!slot && asked_for_room)
            break;
        if ((asked_for_room = !slot)) {
            ibv_req_notify_cq(verbs->queue, 0);
            reap(verbs);
        } else {
            ssize_t sent = send_message(verbs, slot, &cursor);
            if (sent < 0)
                return unlock(verbs, sent);
            total += sent;
        }
    }
    return unlock(verbs, total);
}

static bool is_lent(const struct verbs_rail *verbs, const void *memory, size_t nbytes)
{
    for (uint32_t at = verbs->consumed_by_peer; at != verbs->sent; at++)
        if (verbs->loans[at % VERBS_CREDITS] &&
            verbs->loans[at % VERBS_CREDITS] - (uintptr_t)memory < nbytes)
            return true;
    return false;
}

/* Only spares the rail: verbs_forget follows, and would make a late READ fail. */
static void verbs_recall(tbr_rail *rail, const void *memory, size_t nbytes)
{
    struct verbs_rail *verbs = lock(rail);
    for (uint64_t began = os_now();
         memory && !verbs->error && is_lent(verbs, memory, nbytes) && os_now() - began < PATIENCE;
         sched_yield())
        reap(verbs);
    unlock(verbs, 0);
}

static bool verbs_forget(tbr_rail *rail, const void *owner)
{
    struct verbs_rail *verbs = lock(rail);
    bool has_any = false;
    for (unsigned at = 0; at < VERBS_REGISTRATIONS; at++) {
        struct registration *entry = &verbs->registrations[at];
        entry->is_forgotten |= entry->owner == owner;
        has_any |= entry->owner == owner || entry->is_changing;
    }
    unlock(verbs, 0);
    return has_any;
}

static void verbs_tidy(tbr_rail *rail)
{
    struct verbs_rail *verbs = lock(rail);
    verbs_deregister_forgotten(verbs);
    unlock(verbs, 0);
}

/* ---- Reading ---- */

static void start_pull(struct verbs_rail *verbs, const struct verbs_header *loan,
                       const struct space *space)
{
    size_t left = loan->loan_bytes - verbs->taken, nbytes = smaller(left, space->nbytes);
    verbs_register(verbs, &space->extent, space->data, nbytes, false);
    const struct registration *target =
        verbs_registration(verbs, &space->extent, space->data, nbytes, false);
    if (!target)
        nbytes = smaller(left, VERBS_BOUNCE_BYTES);
    size_t part_bytes = larger((nbytes + VERBS_READS - 1) / VERBS_READS, LEAST_PART);
    verbs->pull = (struct pull){nbytes, part_bytes, .target = target};
    for (size_t at = 0; at < nbytes; at += part_bytes)
        post(verbs,
             (struct ibv_send_wr){
                 .wr_id = READ_ID,
                 .opcode = IBV_WR_RDMA_READ,
                 .wr.rdma = {loan->loan_address + verbs->taken + at, loan->loan_key}},
             (struct ibv_sge){(uintptr_t)(target ? space->data : verbs->pool->bounce) + at,
                              (uint32_t)smaller(part_bytes, nbytes - at),
                              (target ? target->mr : verbs->pool_mr)->lkey});
}

/* What could not be stored counts as spoiled, so the stripe comes again, and is then refused. */
static size_t copy_out(const struct space *space, const uint8_t *bytes, size_t available,
                       bool *spoiled)
{
    size_t nbytes = smaller(available, space->nbytes);
    *spoiled |= space->data && !try_copy(space->data, bytes, nbytes);
    return nbytes;
}

static size_t read_loan(struct verbs_rail *verbs, const struct verbs_header *loan,
                        const struct space *space, bool *spoiled)
{
    struct pull *pull = &verbs->pull;
    if (!pull->nbytes && !space->data)
        return smaller(loan->loan_bytes - verbs->taken, space->nbytes);
    if (!pull->nbytes && !verbs->error)
        start_pull(verbs, loan, space);
    size_t nbytes = pull->landed - pull->taken;
    if (!pull->target)
        nbytes = copy_out(space, verbs->pool->bounce + pull->taken, nbytes, spoiled);
    if ((pull->taken += nbytes) == pull->nbytes)
        *pull = (struct pull){0};
    return nbytes;
}

/* Nothing less than destroying the queue pair makes sure that the card has stopped storing. */
static void give_up_pull(struct verbs_rail *verbs)
{
    struct ibv_qp *pair = is_pulling(verbs) ? verbs->pair : NULL;
    verbs->pull = (struct pull){0};
    if (!pair)
        return;
    fail(verbs, ETIMEDOUT);
    verbs->pair = NULL;
    pthread_mutex_unlock(&verbs->lock);
    library.ibv_destroy_qp(pair);
    os_lock(&verbs->lock);
}

static ssize_t verbs_read(tbr_rail *rail, const struct space *spaces, unsigned count, bool *spoiled)
{
    (void)count;
    struct verbs_rail *verbs = lock(rail);
    if (verbs->arrived == verbs->consumed || is_pulling(verbs))
        reap(verbs);
    if (verbs->arrived == verbs->consumed)
        return unlock(verbs, 0);
    const struct arrival *arrival = &verbs->arrivals[verbs->consumed % VERBS_CREDITS];
    const struct verbs_slot *slot = &verbs->pool->receives[arrival->slot];
    size_t nbytes = slot->header.loan_bytes ? read_loan(verbs, &slot->header, spaces, spoiled)
                                            : copy_out(spaces, slot->bytes + verbs->taken,
                                                       arrival->nbytes - verbs->taken, spoiled);
    if ((verbs->taken += nbytes) == arrival->nbytes) {
        verbs->taken = 0;
        verbs->consumed++;
        verbs->owes_note |=
            slot->header.loan_bytes || verbs->consumed - verbs->announced >= VERBS_CREDITS / 2;
        verbs_post_receive(verbs, arrival->slot);
        send_note_if_owed(verbs);
    }
    if (verbs->error)
        give_up_pull(verbs);
    rail->is_storing = verbs->pull.target != NULL;
    return unlock(verbs, (ssize_t)nbytes);
}

static void verbs_stop_storing(tbr_rail *rail)
{
    struct verbs_rail *verbs = lock(rail);
    for (uint64_t began = os_now();
         is_pulling(verbs) && !verbs->error && os_now() - began < PATIENCE; sched_yield())
        reap(verbs);
    give_up_pull(verbs);
    rail->is_storing = false;
    unlock(verbs, 0);
}

static bool verbs_is_readable(tbr_rail *rail)
{
    struct verbs_rail *verbs = lock(rail);
    reap(verbs);
    unlock(verbs, 0);
    return rail->holds_input;
}

/* ---- The doorbell is the completion channel ---- */

static void verbs_set_sleeping(tbr_rail *rail, bool is_sleeping)
{
    if (is_sleeping)
        ibv_req_notify_cq(((struct verbs_rail *)(void *)rail)->queue, 0);
}

static void verbs_answer(tbr_rail *rail)
{
    struct verbs_rail *verbs = lock(rail);
    struct ibv_cq *queue;
    void *context;
    if (!library.ibv_get_cq_event(verbs->channel, &queue, &context))
        library.ibv_ack_cq_events(queue, 1);
    unlock(verbs, 0);
}

const struct rail_kind verbs_kind = {
    .write = verbs_write,
    .read = verbs_read,
    .is_readable = verbs_is_readable,
    .close = verbs_close,
    .recall = verbs_recall,
    .forget = verbs_forget,
    .tidy = verbs_tidy,
    .stop_storing = verbs_stop_storing,
    .set_sleeping = verbs_set_sleeping,
    .answer = verbs_answer,
    .handicap_ns = 20 * MICROSECOND,
};

#endif
