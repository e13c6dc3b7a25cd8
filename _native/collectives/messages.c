/* A group's messages to and from its neighbours, and the standing buffers that they pass through.
 *
 * A payload is copied behind its header, or lent to the engine as a message of its own. For a
 * neighbour on this host it is copied into a block which that one maps, and only the header
 * travels. A direct piece has a channel of its own, where it finds its target as the receive. So
 * there is one way to wait, and one to learn of a loss. */
#include <sys/mman.h>

#include "core/user_memory.h"
#include "group.h"
#include "util/list.h"

/* Less than this travels faster in its message than beside it. */
#define LEAST_SHARED 256
/* The engine's threads read the other neighbours' rails. */
#define MOST_DRIVEN_NEIGHBOURS 16
#define BOX_BYTES ((INBOX_SLOTS + OUTBOX_SLOTS) * SLOT_BYTES)
#define SHARED_BYTES ((uint64_t)SHARED_SLOTS * TBR_PIECE_BYTES)
#define UNSUBMITTED 1

/* ---- Posting ---- */

void messages_submit(tbr_group *group)
{
    if (group->has_unsubmitted && !tbr_submit(group->queue))
        group_fail(group, NULL, TBR_FAILED, TBR_NO_MEMORY);
    group->has_unsubmitted = group->has_output = false;
}

static void post(struct ticket *ticket, uint32_t channel, uint8_t opcode, const void *local,
                 uint64_t nbytes)
{
    assert(!ticket->operation);
    const struct neighbour *neighbour = ticket->neighbour;
    tbr_group *group = neighbour->group;
    struct tbr_request *request;
    while (!(request = tbr_next_request(group->queue)))
        messages_submit(group);
    request->connection = neighbour->route.connection;
    request->channel = channel;
    request->opcode = opcode;
    request->flags = ticket->purpose == FOR_OUTBOX ? TBR_PROMPT | TBR_DELAYED_ACK : TBR_PROMPT;
    request->local = (void *)local;
    request->nbytes = nbytes;
    request->user_data = (uintptr_t)ticket;
    request->operation = &ticket->operation;
    ticket->operation = UNSUBMITTED;
    group->has_unsubmitted = true;
    group->has_output |= opcode == TBR_SEND;
}

static struct header *inbox_at(const struct neighbour *neighbour, uint64_t count)
{
    return (void *)(neighbour->inbox + count % INBOX_SLOTS * SLOT_BYTES);
}

static void post_receive(struct neighbour *neighbour, uint64_t count)
{
    post(&neighbour->receives[count % INBOX_SLOTS], neighbour->route.channel, TBR_RECEIVE,
         inbox_at(neighbour, count), SLOT_BYTES);
}

static void listen_for_notice(struct neighbour *neighbour)
{
    post(&neighbour->notice_receive, neighbour->route.notice_channel, TBR_RECEIVE,
         &neighbour->heard, sizeof neighbour->heard);
}

/* ---- Failures ---- */

static void reject(struct neighbour *neighbour)
{
    group_fail(neighbour->group, neighbour, TBR_FAILED, TBR_PEER_FAULTY);
}

/* One that has finished this collective needs nothing more of us, and has sent us all. */
void neighbour_check_notice(struct neighbour *neighbour)
{
    if (neighbour->has_notice &&
        neighbour->heard.head.finished <= neighbour->group->report.finished)
        group_fail(neighbour->group, neighbour, TBR_HEARD_NOTICE, TBR_OK);
}

/* If its connection has ended, the notice channel ends too, and may first say why. */
static void blame(struct neighbour *neighbour, int status)
{
    bool has_ended =
        (status >= TBR_CLOSED && status <= TBR_PEER_FAULTY) || status == TBR_NO_PROGRESS;
    if (status && neighbour->has_notice)
        group_fail(neighbour->group, neighbour, TBR_HEARD_NOTICE, TBR_OK);
    else if (status && (!has_ended || neighbour->notice_status))
        group_fail(neighbour->group, neighbour, TBR_FAILED, status);
}

/* It has taken a payload back, so its notice will follow. */
static void await_notice(struct neighbour *neighbour)
{
    blame(neighbour, neighbour->has_notice ? TBR_CLOSED : neighbour->notice_status);
}

/* ---- Sending ---- */

/* The lowest, so that few are ever touched. */
static int free_slot(const struct neighbour *neighbour)
{
    for (int slot = 0; slot < OUTBOX_SLOTS; slot++)
        if (!neighbour->sends[slot].operation && !neighbour->loans[slot].operation &&
            !neighbour->copies[slot].operation)
            return slot;
    return -1;
}

static bool await_room(struct neighbour *neighbour)
{
    blame(neighbour, neighbour->send_status ? neighbour->send_status : neighbour->notice_status);
    return false;
}

static bool copy_payload(tbr_group *group, uint8_t *place, const uint8_t *payload, uint32_t nbytes)
{
    bool works = !nbytes || try_copy(place, payload, nbytes);
    if (!works)
        group_fail(group, NULL, TBR_FAILED, TBR_FAULT);
    return works;
}

static void lend(struct ticket *loan, uint32_t channel, const uint8_t *payload, uint32_t nbytes)
{
    struct run *run = &loan->neighbour->group->run;
    loan->number = run->sent;
    run->loans++;
    post(loan, channel, TBR_SEND, payload, nbytes);
}

bool neighbour_send(struct neighbour *neighbour, const uint8_t *label, const uint8_t *payload,
                    uint32_t nbytes, bool lends)
{
    assert(nbytes <= TBR_PIECE_BYTES);
    tbr_group *group = neighbour->group;
    int slot = free_slot(neighbour);
    bool shares = neighbour->maps_ours && nbytes >= LEAST_SHARED;
    bool is_full = shares && neighbour->shared_count - neighbour->taken_by_it >= SHARED_SLOTS;
    /* A label may be what brings the neighbour the room for its own. */
    shares &= !is_full;
    if (neighbour->send_status || slot < 0 || (is_full && !label))
        return await_room(neighbour);
    struct header *header = (void *)(neighbour->outbox + (size_t)slot * SLOT_BYTES);
    *header = (struct header){
        .collective = group->report.finished,
        .taken = neighbour->taken,
        .block_inode = neighbour->shared ? group->block_inode : 0,
        .block_fd = group->block_fd,
        .nbytes = nbytes,
        .is_label = label != NULL,
        .carriage = shares  ? IS_SHARED
                    : lends ? COMES_NEXT
                            : FOLLOWS,
        .maps_block = neighbour->view != NULL,
    };
    if (label) {
        memcpy(header->label, label, TBR_LABEL_BYTES);
        neighbour->taken_told = neighbour->taken;
    }
    uint8_t *place = (uint8_t *)(header + 1);
    if (shares) {
        place = neighbour->shared + neighbour->shared_count++ % SHARED_SLOTS * TBR_PIECE_BYTES;
        header->offset = (uint64_t)(place - group->block);
    }
    if (header->carriage != COMES_NEXT && !copy_payload(group, place, payload, nbytes))
        return false;
    post(&neighbour->sends[slot], neighbour->route.channel, TBR_SEND, header,
         sizeof *header + (header->carriage == FOLLOWS ? nbytes : 0));
    if (header->carriage == COMES_NEXT)
        lend(&neighbour->loans[slot], neighbour->route.channel, payload, nbytes);
    return true;
}

bool neighbour_send_direct(struct neighbour *neighbour, const uint8_t *payload, uint32_t nbytes,
                           bool lends)
{
    assert(nbytes <= TBR_PIECE_BYTES);
    int slot = free_slot(neighbour);
    if (neighbour->send_status || slot < 0)
        return await_room(neighbour);
    uint32_t channel = neighbour->route.direct_channel;
    uint8_t *number = neighbour->outbox + (size_t)slot * SLOT_BYTES;
    uint8_t *copy = number + sizeof(struct header);
    /* A neighbour on this host fetches a loan itself, and answers at once. */
    lends |= neighbour->shared != NULL;
    if (!lends && !copy_payload(neighbour->group, copy, payload, nbytes))
        return false;
    memcpy(number, &neighbour->direct_sent, sizeof neighbour->direct_sent);
    post(&neighbour->sends[slot], channel, TBR_SEND, number, sizeof neighbour->direct_sent);
    neighbour->direct_sent++;
    if (lends)
        lend(&neighbour->loans[slot], channel, payload, nbytes);
    else
        post(&neighbour->copies[slot], channel, TBR_SEND, copy, nbytes);
    return true;
}

/* Every header tells it too. But only a label is sure to be read: a piece may wait behind others,
 * which the neighbour cannot store until it has room to send. */
static void send_credit_if_due(struct neighbour *neighbour)
{
    if (neighbour->taken - neighbour->taken_told < SHARED_SLOTS / 2 ||
        neighbour->credit_send.operation)
        return;
    neighbour->credit.finished = neighbour->taken_told = neighbour->taken;
    post(&neighbour->credit_send, neighbour->route.notice_channel, TBR_SEND, &neighbour->credit,
         sizeof neighbour->credit);
}

/* ---- Receiving ---- */

static bool take_credit(struct neighbour *neighbour, uint64_t taken)
{
    neighbour->taken_by_it =
        larger(neighbour->taken_by_it, smaller(taken, neighbour->shared_count));
    return taken <= neighbour->shared_count;
}

static bool take_header(struct neighbour *neighbour, const struct header *header, uint64_t size)
{
    if (size < sizeof *header || header->nbytes > TBR_PIECE_BYTES || header->carriage > IS_SHARED ||
        size != sizeof *header + (header->carriage == FOLLOWS ? header->nbytes : 0))
        return false;
    if (header->block_inode && !neighbour->has_tried_mapping) {
        neighbour->has_tried_mapping = true;
        neighbour->view = tbr_map_peer_memory(neighbour->route.connection, header->block_fd,
                                              header->block_inode, &neighbour->view_bytes);
    }
    neighbour->maps_ours = header->maps_block && neighbour->shared;
    neighbour->awaits_payload = header->carriage == COMES_NEXT;
    bool is_in_view = neighbour->view && header->offset <= neighbour->view_bytes &&
                      header->nbytes <= neighbour->view_bytes - header->offset;
    return take_credit(neighbour, header->taken) && (header->carriage != IS_SHARED || is_in_view);
}

static void take_arrival(struct ticket *ticket, int status, uint64_t size)
{
    struct neighbour *neighbour = ticket->neighbour;
    if (status == TBR_TOO_BIG)
        reject(neighbour);
    if (status || neighbour->receive_status) {
        neighbour->receive_status = neighbour->receive_status ? neighbour->receive_status : status;
        return;
    }
    ticket->number = (uint32_t)size;
    const struct header *header = inbox_at(neighbour, neighbour->arrived++);
    if (neighbour->awaits_payload)
        neighbour->awaits_payload = false;
    else if (!take_header(neighbour, header, size))
        reject(neighbour);
}

static void take_notice(struct neighbour *neighbour, int status, uint64_t size)
{
    const struct tbr_group_notice *notice = &neighbour->heard.head;
    if (status && status != TBR_TOO_BIG) {
        neighbour->notice_status = status;
    } else if (status || size < sizeof *notice) {
        reject(neighbour);
    } else if (notice->is_notice) {
        neighbour->has_notice = true;
        neighbour->notice_receive.number = (uint32_t)(size - sizeof *notice);
        neighbour_check_notice(neighbour);
    } else if (!take_credit(neighbour, notice->finished)) {
        reject(neighbour);
    } else if (!neighbour->group->is_stopping) {
        listen_for_notice(neighbour);
    }
}

void neighbour_consume(struct neighbour *neighbour)
{
    uint8_t carriage = inbox_at(neighbour, neighbour->consumed)->carriage;
    for (int messages = carriage == COMES_NEXT ? 2 : 1; messages; messages--)
        post_receive(neighbour, neighbour->consumed++);
    neighbour->taken += carriage == IS_SHARED;
    send_credit_if_due(neighbour);
}

const struct header *neighbour_peek(struct neighbour *neighbour, const uint8_t **payload)
{
    tbr_group *group = neighbour->group;
    for (; group->outcome == TBR_RUNNING; neighbour_consume(neighbour)) {
        const struct header *header = inbox_at(neighbour, neighbour->consumed);
        uint64_t waiting = neighbour->arrived - neighbour->consumed, next = neighbour->consumed + 1;
        if (!waiting || (header->carriage == COMES_NEXT && waiting < 2)) {
            /* The inbox never refuses, so that was the sender's array. */
            if (neighbour->receive_status == TBR_FAULT)
                await_notice(neighbour);
            else
                blame(neighbour, neighbour->receive_status);
            break;
        }
        /* A header in the place of a payload. */
        if (header->carriage == COMES_NEXT &&
            neighbour->receives[next % INBOX_SLOTS].number != header->nbytes) {
            await_notice(neighbour);
            break;
        }
        *payload = header->carriage == COMES_NEXT  ? (const uint8_t *)inbox_at(neighbour, next)
                   : header->carriage == IS_SHARED ? neighbour->view + header->offset
                                                   : (const uint8_t *)(header + 1);
        if (header->collective == group->report.finished)
            return header;
        /* An earlier one is a piece that was sent before its labels turned out to disagree. */
        if (header->collective > group->report.finished)
            reject(neighbour);
    }
    return NULL;
}

bool neighbour_expect_direct(struct neighbour *neighbour, uint8_t *target, uint32_t nbytes)
{
    if (neighbour->direct_expected - neighbour->direct_taken == DIRECT_SLOTS)
        return false;
    struct direct_slot *slot = &neighbour->direct[neighbour->direct_expected++ % DIRECT_SLOTS];
    uint32_t channel = neighbour->route.direct_channel;
    slot->target = target;
    slot->nbytes = nbytes;
    post(&slot->receives[0], channel, TBR_RECEIVE, &slot->number, sizeof slot->number);
    post(&slot->receives[1], channel, TBR_RECEIVE, target, nbytes);
    return true;
}

bool neighbour_take_direct(struct neighbour *neighbour)
{
    const struct direct_slot *slot = &neighbour->direct[neighbour->direct_taken % DIRECT_SLOTS];
    if (neighbour->direct_taken == neighbour->direct_expected || slot->receives[0].operation ||
        slot->receives[1].operation)
        return false;
    if (slot->receives[0].number == sizeof slot->number &&
        slot->number == neighbour->direct_taken && slot->receives[1].number == slot->nbytes) {
        neighbour->direct_taken++;
        return true;
    }
    await_notice(neighbour);
    return false;
}

/* The engine does not say whose memory has refused. If it was ours, that must be the group's
 * failure, and not the notice with which the sender answers it. */
static void check_target(tbr_group *group, const struct direct_slot *slot)
{
    if (!os_memory_is_usable(slot->target, slot->nbytes, true))
        group_fail(group, NULL, TBR_FAILED, TBR_FAULT);
}

/* ---- Completions ---- */

/* A rank that has told its label and died is not waited for, but one that is late would hide it. */
void messages_check_losses(tbr_group *group)
{
    for (uint32_t at = 0; at < group->neighbour_count; at++) {
        int status = group->neighbours[at].notice_status;
        if (status == TBR_PEER_LOST || status == TBR_NO_PROGRESS)
            blame(&group->neighbours[at], status);
    }
}

static void dispatch(tbr_group *group, const struct tbr_completion *completion)
{
    struct ticket *ticket = (void *)(uintptr_t)completion->user_data;
    struct neighbour *neighbour = ticket->neighbour;
    int status = (int)completion->status;
    ticket->operation = 0;
    if (ticket->purpose == FOR_INBOX) {
        take_arrival(ticket, status, completion->value);
    } else if (ticket->purpose == FOR_NOTICE) {
        take_notice(neighbour, status, completion->value);
    } else if (ticket->purpose == FOR_NUMBER || ticket->purpose == FOR_TARGET) {
        ticket->number = status ? 0 : (uint32_t)completion->value;
        if (ticket->purpose == FOR_TARGET && status == TBR_FAULT)
            check_target(group, CONTAINER_OF(ticket, struct direct_slot, receives[1]));
    } else if (status) {
        /* A loan that failed stays counted, so its collective cannot finish. */
        neighbour->send_status = status;
    } else if (ticket->purpose == FOR_LOAN) {
        group->run.loans--;
    } else if (ticket->purpose == FOR_CREDIT && !group->is_stopping) {
        send_credit_if_due(neighbour);
    }
    if (ticket->purpose == FOR_LOAN && status)
        neighbour->has_failed_loan = true;
    if (neighbour->has_failed_loan)
        blame(neighbour, neighbour->send_status);
}

void messages_poll(tbr_group *group, bool drives, unsigned flags)
{
    messages_submit(group);
    unsigned count = drives ? (unsigned)smaller(group->neighbour_count, MOST_DRIVEN_NEIGHBOURS) : 0;
    uint64_t tail = tbr_poll_many(group->queue, group->head, group->connections, count, flags);
    const struct tbr_completion *ring = tbr_completions(group->queue);
    while (group->head != tail)
        dispatch(group, &ring[group->head++ % TBR_RING_ENTRIES]);
}

/* ---- Opening and closing ---- */

static void prepare(struct neighbour *neighbour, struct ticket *tickets, size_t count, int purpose)
{
    while (count--)
        tickets[count] = (struct ticket){.purpose = purpose, .neighbour = neighbour};
}

/* Without a block, which the process may have run out of, all goes in messages. */
static void share_block(tbr_group *group)
{
    size_t nbytes = 0;
    for (uint32_t at = 0; at < group->neighbour_count; at++)
        nbytes += tbr_connection_is_local(group->connections[at]) * SHARED_BYTES;
    if (!nbytes || !(group->block = tbr_memory_new(nbytes)))
        return;
    tbr_memory_identify(group->block, &group->block_fd, &group->block_inode);
    for (uint32_t at = 0; nbytes && at < group->neighbour_count; at++)
        if (tbr_connection_is_local(group->connections[at]))
            group->neighbours[at].shared = group->block + (nbytes -= SHARED_BYTES);
}

/* Pages that are never touched cost nothing. */
bool messages_open(tbr_group *group)
{
    if (group->boxes || !group->neighbour_count)
        return true;
    void *boxes = mmap(NULL, group->neighbour_count * BOX_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (boxes == MAP_FAILED)
        return false;
    madvise(boxes, group->neighbour_count * BOX_BYTES, MADV_NOHUGEPAGE);
    group->boxes = boxes;
    share_block(group);
    for (uint32_t at = 0; at < group->neighbour_count; at++) {
        struct neighbour *neighbour = &group->neighbours[at];
        neighbour->inbox = group->boxes + at * BOX_BYTES;
        neighbour->outbox = neighbour->inbox + INBOX_SLOTS * SLOT_BYTES;
        prepare(neighbour, neighbour->receives, INBOX_SLOTS, FOR_INBOX);
        prepare(neighbour, neighbour->sends, OUTBOX_SLOTS, FOR_OUTBOX);
        prepare(neighbour, neighbour->loans, OUTBOX_SLOTS, FOR_LOAN);
        prepare(neighbour, neighbour->copies, OUTBOX_SLOTS, FOR_OUTBOX);
        for (int slot = 0; slot < DIRECT_SLOTS; slot++) {
            prepare(neighbour, &neighbour->direct[slot].receives[0], 1, FOR_NUMBER);
            prepare(neighbour, &neighbour->direct[slot].receives[1], 1, FOR_TARGET);
        }
        prepare(neighbour, &neighbour->notice_receive, 1, FOR_NOTICE);
        prepare(neighbour, &neighbour->credit_send, 1, FOR_CREDIT);
        listen_for_notice(neighbour);
        for (uint64_t count = 0; count < INBOX_SLOTS; count++)
            post_receive(neighbour, count);
    }
    return true;
}

/* Returns whether any is pending. One that memory ran out for never will be. */
static bool withdraw(const struct ticket *tickets, size_t count, bool cancels)
{
    bool is_pending = false;
    for (size_t at = 0; at < count; at++) {
        is_pending |= tickets[at].operation > UNSUBMITTED;
        if (cancels && tickets[at].operation > UNSUBMITTED)
            tbr_cancel(tickets[at].operation);
    }
    return is_pending;
}

void messages_recall_arrays(tbr_group *group)
{
    messages_submit(group);
    for (uint32_t at = 0; at < group->neighbour_count; at++) {
        struct neighbour *neighbour = &group->neighbours[at];
        withdraw(neighbour->loans, OUTBOX_SLOTS, true);
        for (int slot = 0; slot < DIRECT_SLOTS; slot++)
            withdraw(neighbour->direct[slot].receives, 2, true);
    }
}

bool messages_stop(tbr_group *group, bool sends_too)
{
    assert(group->is_stopping);
    messages_poll(group, false, TBR_POLL_WOKEN);
    bool is_pending = false;
    for (uint32_t at = 0; at < group->neighbour_count; at++) {
        struct neighbour *neighbour = &group->neighbours[at];
        withdraw(neighbour->receives, INBOX_SLOTS, true);
        withdraw(&neighbour->notice_receive, 1, true);
        withdraw(&neighbour->credit_send, 1, sends_too);
        is_pending |= withdraw(neighbour->sends, OUTBOX_SLOTS, sends_too);
        is_pending |= withdraw(neighbour->copies, OUTBOX_SLOTS, sends_too);
    }
    messages_poll(group, false, TBR_POLL_LAST);
    return !is_pending;
}

void messages_close(tbr_group *group)
{
    for (uint32_t at = 0; at < group->neighbour_count; at++)
        if (group->neighbours[at].view)
            munmap((void *)group->neighbours[at].view, group->neighbours[at].view_bytes);
    if (group->boxes)
        munmap(group->boxes, group->neighbour_count * BOX_BYTES);
    if (group->block)
        tbr_memory_free(group->block);
}
