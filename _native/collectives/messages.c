/* A group's messages to and from its neighbours, and the standing buffers that they pass through.
 *
 * A payload is copied behind its header, or lent to the engine as a message of its own. For a
 * neighbour on this host it is copied into a block which that one maps, and only the header
 * travels. So there is one way to wait, and one to learn of a loss. */
#include <sys/mman.h>

#include "group.h"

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

static void post(struct ticket *ticket, uint8_t opcode, const void *local, uint64_t nbytes)
{
    assert(!ticket->operation);
    const struct neighbour *neighbour = ticket->neighbour;
    tbr_group *group = neighbour->group;
    struct tbr_request *request;
    while (!(request = tbr_next_request(group->queue)))
        messages_submit(group);
    bool is_news = ticket->purpose == FOR_NEWS || ticket->purpose == FOR_CREDIT;
    request->connection = neighbour->route.connection;
    request->channel = is_news ? neighbour->route.news_channel : neighbour->route.channel;
    request->opcode = opcode;
    request->flags = ticket->purpose == FOR_OUTBOX ? TBR_PROMPT | TBR_PATIENT : TBR_PROMPT;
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
    post(&neighbour->receives[count % INBOX_SLOTS], TBR_RECEIVE, inbox_at(neighbour, count),
         SLOT_BYTES);
}

static void listen_for_news(struct neighbour *neighbour)
{
    post(&neighbour->news_receive, TBR_RECEIVE, &neighbour->heard, sizeof neighbour->heard);
}

/* ---- Failures ---- */

static void reject(struct neighbour *neighbour)
{
    group_fail(neighbour->group, neighbour, TBR_FAILED, TBR_PEER_FAULTY);
}

/* One that has finished this collective needs nothing more of us, and has sent us all. */
void neighbour_check_news(struct neighbour *neighbour)
{
    if (neighbour->has_news && neighbour->heard.head.finished <= neighbour->group->report.finished)
        group_fail(neighbour->group, neighbour, TBR_HEARD_NEWS, TBR_OK);
}

/* If its connection has ended, the news channel ends too, and may first say why. */
static void blame(struct neighbour *neighbour, int status)
{
    bool has_ended = status >= TBR_CLOSED && status <= TBR_PEER_FAULTY;
    if (status && neighbour->has_news)
        group_fail(neighbour->group, neighbour, TBR_HEARD_NEWS, TBR_OK);
    else if (status && (!has_ended || neighbour->news_status))
        group_fail(neighbour->group, neighbour, TBR_FAILED, status);
}

/* ---- Sending ---- */

/* The lowest, so that few are ever touched. */
static int free_slot(const struct neighbour *neighbour)
{
    for (int slot = 0; slot < OUTBOX_SLOTS; slot++)
        if (!neighbour->sends[slot].operation && !neighbour->loans[slot].operation)
            return slot;
    return -1;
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
    if (neighbour->send_status || slot < 0 || (is_full && !label)) {
        blame(neighbour, neighbour->send_status ? neighbour->send_status : neighbour->news_status);
        return false;
    }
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
    if (shares) {
        uint8_t *place =
            neighbour->shared + neighbour->shared_count++ % SHARED_SLOTS * TBR_PIECE_BYTES;
        header->offset = (uint64_t)(place - group->block);
        memcpy(place, payload, nbytes);
    } else if (header->carriage == FOLLOWS && nbytes) {
        memcpy(header + 1, payload, nbytes);
    }
    post(&neighbour->sends[slot], TBR_SEND, header,
         sizeof *header + (header->carriage == FOLLOWS ? nbytes : 0));
    if (header->carriage == COMES_NEXT) {
        neighbour->loans[slot].number = group->run.sent;
        group->run.loans++;
        post(&neighbour->loans[slot], TBR_SEND, payload, nbytes);
    }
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
    post(&neighbour->credit_send, TBR_SEND, &neighbour->credit, sizeof neighbour->credit);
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

static void take_news(struct neighbour *neighbour, int status, uint64_t size)
{
    const struct tbr_group_news *news = &neighbour->heard.head;
    if (status && status != TBR_TOO_BIG) {
        neighbour->news_status = status;
    } else if (status || size < sizeof *news) {
        reject(neighbour);
    } else if (news->is_news) {
        neighbour->has_news = true;
        neighbour->news_receive.number = (uint32_t)(size - sizeof *news);
        neighbour_check_news(neighbour);
    } else if (!take_credit(neighbour, news->finished)) {
        reject(neighbour);
    } else if (!neighbour->group->is_stopping) {
        listen_for_news(neighbour);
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
            blame(neighbour, neighbour->receive_status);
            break;
        }
        /* A header in the place of a payload: it has taken that back, and its news will follow. */
        if (header->carriage == COMES_NEXT &&
            neighbour->receives[next % INBOX_SLOTS].number != header->nbytes) {
            blame(neighbour, neighbour->has_news ? TBR_CLOSED : neighbour->news_status);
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

/* ---- Completions ---- */

/* A rank that has told its label and died is not waited for, but one that is late would hide it. */
void messages_check_losses(tbr_group *group)
{
    for (uint32_t at = 0; at < group->neighbour_count; at++)
        if (group->neighbours[at].news_status == TBR_PEER_LOST)
            blame(&group->neighbours[at], TBR_PEER_LOST);
}

static void dispatch(tbr_group *group, const struct tbr_completion *completion)
{
    struct ticket *ticket = (void *)(uintptr_t)completion->user_data;
    struct neighbour *neighbour = ticket->neighbour;
    int status = (int)completion->status;
    ticket->operation = 0;
    if (ticket->purpose == FOR_INBOX) {
        take_arrival(ticket, status, completion->value);
    } else if (ticket->purpose == FOR_NEWS) {
        take_news(neighbour, status, completion->value);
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
        prepare(neighbour, &neighbour->news_receive, 1, FOR_NEWS);
        prepare(neighbour, &neighbour->credit_send, 1, FOR_CREDIT);
        listen_for_news(neighbour);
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

void messages_recall_loans(tbr_group *group)
{
    messages_submit(group);
    for (uint32_t at = 0; at < group->neighbour_count; at++)
        withdraw(group->neighbours[at].loans, OUTBOX_SLOTS, true);
}

bool messages_stop(tbr_group *group, bool sends_too)
{
    assert(group->is_stopping);
    messages_poll(group, false, TBR_POLL_WOKEN);
    bool is_pending = false;
    for (uint32_t at = 0; at < group->neighbour_count; at++) {
        struct neighbour *neighbour = &group->neighbours[at];
        withdraw(neighbour->receives, INBOX_SLOTS, true);
        withdraw(&neighbour->news_receive, 1, true);
        withdraw(&neighbour->credit_send, 1, sends_too);
        is_pending |= withdraw(neighbour->sends, OUTBOX_SLOTS, sends_too);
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
