/* Receiving messages and notifications: in order, whole, and within the credit that we gave.
 *
 * The next message goes straight into a waiting receive's buffer; others into private memory. */
#include <stdlib.h>
#include <string.h>

#include "session.h"

static struct receive_queue *receive_queue_of(const struct op *op)
{
    return &op->channel
                ->receive_queues[op->request.opcode == TBR_RECEIVE ? MESSAGES : NOTIFICATIONS];
}

static uint64_t message_key(const struct receive_queue *queue, uint64_t number)
{
    return number << LANE_BITS | queue->lane;
}

static struct message *find(const struct session *session, const struct receive_queue *queue,
                            uint64_t number)
{
    return table_find(&session->messages, message_key(queue, number));
}

static bool is_ahead(const struct receive_queue *queue, uint64_t number)
{
    return number >= queue->next_number && number - queue->next_number <= SESSION_CREDIT_MESSAGES;
}

static void release_data(struct message *message)
{
    if (!message->receive)
        spares_give_back(message->data);
    message->data = NULL;
    message->receive = NULL;
}

void message_free(void *message)
{
    release_data(message);
    free(message);
}

/* Refuses the message's further stripes, so the sender drops it, and its receive then fails. */
void message_refuse(struct message *message)
{
    message->is_refused = true;
    if (message->receive)
        message->receive->status = TBR_FAULT;
}

static uint64_t seam(const struct session *session, uint64_t offset)
{
    return scramble(offset ^ session->seed);
}

static struct message *message_new(struct session *session, struct receive_queue *queue,
                                   uint64_t number, uint64_t size)
{
    struct message *message = malloc(sizeof *message);
    if (!message || !table_insert(&session->messages, message_key(queue, number), message)) {
        free(message);
        session_fail(session, TBR_NO_MEMORY);
        return NULL;
    }
    *message = (struct message){
        .number = number, .size = size, .seams = seam(session, 0) - seam(session, size)};
    return message;
}

static void bind(struct message *message, struct op *receive)
{
    assert(!message->data && message->size <= receive->request.nbytes);
    message->receive = receive;
    message->data = receive->request.local;
}

/* Copies a message from private memory into a receive's buffer. */
static bool try_hand_over(const struct message *message, const struct op *receive)
{
    struct runs runs = runs_of_receive(receive);
    struct space buffer = {.data = receive->request.local, .runs = runs.count ? &runs : NULL};
    return try_space_store(&buffer, 0, message->data, message->size);
}

/* Copies a message from the buffer of its receive into private memory. */
static bool try_take_back(const struct message *message, uint8_t *copy)
{
    struct runs runs = runs_of_receive(message->receive);
    struct piece buffer = {.data = message->data, .runs = runs.count ? &runs : NULL};
    return try_piece_load(&buffer, copy, message->size);
}

/* ---- Credit and offers ---- */

static void mark_due(struct session *session, struct receive_queue *queue)
{
    list_append_once(&session->due, &queue->due_node);
}

static bool hold(struct session *session, struct receive_queue *queue, uint64_t size)
{
    struct credit *total = &session->buffered[queue->lane & 1];
    if (size > LANE_CREDIT_BYTES - queue->buffered.bytes ||
        size > SESSION_CREDIT_BYTES - total->bytes || total->messages >= SESSION_CREDIT_MESSAGES)
        return false;
    queue->buffered.bytes += size;
    queue->buffered.messages++;
    total->bytes += size;
    total->messages++;
    return true;
}

/* Notes credit to return. It goes back in batches, and if it can, with other output. An open offer
 * shows that the peer is short of it now. */
static void owe(struct session *session, struct receive_queue *queue, uint64_t size)
{
    queue->owed.bytes += size;
    queue->owed.messages++;
    list_append_once(&session->owing, &queue->owing_node);
    if (session->open_offers || queue->owed.bytes >= LANE_CREDIT_BYTES / 2 ||
        queue->owed.messages > SESSION_CREDIT_MESSAGES / 64)
        mark_due(session, queue);
    else if (queue->owed.bytes >= LANE_CREDIT_BYTES / 8)
        session->may_return_credit = queue;
}

static void return_credit(struct session *session, struct receive_queue *queue)
{
    assert(queue->owed.bytes <= queue->buffered.bytes &&
           queue->owed.messages <= queue->buffered.messages);
    struct stripe *stripe = stripe_new(session, NULL, FRAME_CREDIT);
    stripe->frame.flags = FLAG_DELAYED_ACK;
    stripe->frame.lane = queue->lane;
    stripe->frame.key = queue->owed.messages;
    stripe->frame.size = queue->owed.bytes;
    struct credit *accounts[] = {&queue->buffered, &session->buffered[queue->lane & 1]};
    for (int at = 0; at < 2; at++) {
        accounts[at]->bytes -= queue->owed.bytes;
        accounts[at]->messages -= queue->owed.messages;
    }
    queue->owed = (struct credit){0};
    list_remove(&queue->owing_node);
    stripe_dispatch(session, stripe);
}

static void grant(struct session *session, struct receive_queue *queue)
{
    struct stripe *stripe = stripe_new(session, NULL, FRAME_GRANT);
    stripe->frame.lane = queue->lane;
    stripe->frame.offset = queue->offer.id;
    queue->offer.grant_due = false;
    stripe_dispatch(session, stripe);
}

void receive_queues_send_due(struct session *session)
{
    struct receive_queue *queue;
    while ((queue = LIST_FIRST(&session->due, struct receive_queue, due_node)) &&
           stripes_have_room(session, false)) {
        if (queue->offer.grant_due)
            grant(session, queue);
        else if (queue->owed.messages)
            return_credit(session, queue);
        else
            list_remove(&queue->due_node);
    }
}

/* Returns credit early, since a link is about to write anyway. */
void receive_queues_add_credit(struct session *session)
{
    if (!session->may_return_credit || session->end_status)
        return;
    mark_due(session, session->may_return_credit);
    session->may_return_credit = NULL;
    receive_queues_send_due(session);
}

static void close_offer(struct session *session, struct receive_queue *queue, uint64_t number)
{
    if (queue->offer.open && queue->offer.number == number) {
        queue->offer.open = false;
        session->open_offers--;
    }
}

/* ---- Delivery ---- */

static void conclude(struct session *session, struct op *receive, int status, uint64_t size)
{
    assert(!receive->reported && !list_empty(&receive->queue_node));
    list_remove(&receive->queue_node);
    receive->status = status;
    receive->value = size;
    op_report(session, receive);
}

static void consume(struct session *session, struct receive_queue *queue, struct message *message)
{
    assert(message->number == queue->next_number && !message->writers);
    table_remove(&session->messages, message_key(queue, queue->next_number++));
    if (message->charged)
        owe(session, queue, message->size);
    message_free(message);
}

static void accept_offer(struct session *session, struct receive_queue *queue, struct op *receive)
{
    struct message *message = message_new(session, queue, queue->offer.number, queue->offer.size);
    if (!message)
        return;
    bind(message, receive);
    close_offer(session, queue, message->number);
    queue->offer.grant_due = true;
    mark_due(session, queue);
}

/* Returns whether the next receive, or the next message, has come to the front. */
static bool deliver_one(struct session *session, struct receive_queue *queue)
{
    struct message *message = find(session, queue, queue->next_number);
    struct op *receive = LIST_FIRST(&queue->receives, struct op, queue_node);
    bool offered = !message && queue->offer.open && queue->offer.number == queue->next_number;
    uint64_t size = message ? message->size : queue->offer.size;
    if (message && message->dropped && !message->is_refused) {
        consume(session, queue, message);
    } else if (!receive) {
        return false;
    } else if (message && message->dropped) {
        consume(session, queue, message);
        conclude(session, receive, TBR_FAULT, 0);
    } else if (!(message && message->whole) &&
               (session->finished || (session->peer_closed && !message))) {
        if (message)
            release_data(message);
        conclude(session, receive, session->finished ? session->end_status : TBR_CLOSED, 0);
    } else if (receive->status && !(message && message->receive)) {
        conclude(session, receive, receive->status, 0);
    } else if ((message || offered) && size > receive->request.nbytes) {
        conclude(session, receive, TBR_TOO_BIG, size);
    } else if (message && message->whole && !message->receive && size &&
               !try_hand_over(message, receive)) {
        conclude(session, receive, TBR_FAULT, 0);
    } else if (message && message->whole) {
        consume(session, queue, message);
        conclude(session, receive, TBR_OK, size);
    } else {
        if (offered)
            accept_offer(session, queue, receive);
        return false;
    }
    return true;
}

void receive_queue_deliver(struct session *session, struct receive_queue *queue)
{
    while (deliver_one(session, queue)) {
    }
}

/* Ends the receives that wait in vain, once nothing more will arrive. */
void receive_queues_wake(struct session *session)
{
    for (size_t at = 0; at < session->channels.capacity; at++) {
        struct channel *channel = session->channels.entries[at].value;
        for (int kind = 0; channel && kind < LANE_KINDS; kind++)
            receive_queue_deliver(session, &channel->receive_queues[kind]);
    }
}

void receive_queue_post(struct channel *channel, struct op *op)
{
    op->channel = channel;
    list_append(&receive_queue_of(op)->receives, &op->queue_node);
    receive_queue_deliver(channel->session, receive_queue_of(op));
}

int64_t receive_queue_take(struct channel *channel, uint8_t *target, uint64_t room)
{
    struct receive_queue *queue = &channel->receive_queues[MESSAGES];
    struct message *message = find(channel->session, queue, queue->next_number);
    if (!message || !message->whole || message->size > room || !list_empty(&queue->receives))
        return -1;
    uint64_t size = message->size;
    if (size)
        memcpy(target, message->data, size);
    consume(channel->session, queue, message);
    receive_queue_deliver(channel->session, queue);
    return (int64_t)size;
}

static struct message *message_filling(const struct op *op)
{
    struct message *message =
        find(op->channel->session, receive_queue_of(op), receive_queue_of(op)->next_number);
    return message && message->receive == op ? message : NULL;
}

bool receive_queue_is_filling(const struct op *op)
{
    return message_filling(op) != NULL;
}

/* Moves a message out of its receive into private memory, where the next receive finds it. */
static void unbind(struct session *session, struct message *message)
{
    uint8_t *copy = spares_take(&session->spares, message->size);
    if (!copy)
        session_fail(session, TBR_NO_MEMORY);
    else if ((message->landed || message->writers) && !message->is_refused)
        message->is_refused = !try_take_back(message, copy);
    for (unsigned at = 0; at < session->link_count; at++) {
        struct link *link = session->links[at];
        if (link->rx.placement.message != message)
            continue;
        link->rx.placement.runs = (struct runs){0};
        if (copy)
            link->rx.placement.target = copy + link->rx.frame.offset;
        else
            link_rx_divert(link);
    }
    message->data = copy;
    message->receive = NULL;
}

void receive_queue_cancel(struct op *op)
{
    struct session *session = op->channel->session;
    struct receive_queue *queue = receive_queue_of(op);
    struct message *message = message_filling(op);
    if (message)
        unbind(session, message);
    conclude(session, op, TBR_CANCELLED, 0);
    receive_queue_deliver(session, queue);
}

/* ---- The peer's stripes. NULL or false means that the session must end. ---- */

/* Finds or makes the message that a stripe speaks of, and charges it once. */
static struct message *account(struct session *session, struct receive_queue *queue,
                               const struct frame *frame)
{
    if (!is_ahead(queue, frame->key))
        return NULL;
    struct message *message = find(session, queue, frame->key);
    bool charges = (frame->flags & FLAG_CHARGED) && !(message && message->charged);
    if (message ? message->size != frame->size || message->whole || message->dropped : !charges)
        return NULL;
    if (charges && !hold(session, queue, frame->size))
        return NULL;
    if (!message && !(message = message_new(session, queue, frame->key, frame->size)))
        return NULL;
    message->charged |= charges;
    close_offer(session, queue, frame->key);
    return message;
}

struct message *receive_queue_admit(struct session *session, struct receive_queue *queue,
                                    const struct frame *frame)
{
    if (frame->offset > frame->size || frame->length > frame->size - frame->offset)
        return NULL;
    struct message *message = account(session, queue, frame);
    if (!message || message->data || message->receive)
        return message;
    struct op *receive = LIST_FIRST(&queue->receives, struct op, queue_node);
    if (receive && message->number == queue->next_number &&
        message->size <= receive->request.nbytes) {
        bind(message, receive);
    } else if (!(message->data = spares_take(&session->spares, message->size))) {
        session_fail(session, TBR_NO_MEMORY);
        return NULL;
    }
    receive_queue_deliver(session, queue);
    return message;
}

void receive_queue_landed(struct session *session, struct receive_queue *queue,
                          struct message *message, const struct frame *frame)
{
    message->landed += frame->length;
    message->seams += seam(session, frame->offset + frame->length) - seam(session, frame->offset);
    if (message->landed < message->size)
        return;
    /* Stripes that overlap would leave a gap, and show the application uninitialised memory. */
    if (message->landed > message->size || message->seams || message->writers) {
        session_fail(session, TBR_PEER_FAULTY);
        return;
    }
    message->whole = true;
    session->messages_landed++;
    receive_queue_deliver(session, queue);
}

bool receive_queue_take_offer(struct session *session, struct receive_queue *queue,
                              const struct frame *frame)
{
    if ((queue->lane & 1) == NOTIFICATIONS && frame->size != sizeof(struct tbr_notification))
        return false;
    /* The message may have found credit, and overtaken its offer. */
    if (is_ahead(queue, frame->key) && !find(session, queue, frame->key) &&
        frame->offset >= queue->offer.id) {
        session->open_offers += !queue->offer.open;
        queue->offer.number = frame->key;
        queue->offer.size = frame->size;
        queue->offer.id = frame->offset;
        queue->offer.open = true;
        queue->offer.grant_due = false;
        receive_queue_deliver(session, queue);
    }
    struct receive_queue *owing;
    while ((owing = LIST_FIRST(&session->owing, struct receive_queue, owing_node))) {
        list_remove(&owing->owing_node);
        mark_due(session, owing);
    }
    return true;
}

bool receive_queue_take_drop(struct session *session, struct receive_queue *queue,
                             const struct frame *frame)
{
    bool charged = frame->flags & FLAG_CHARGED;
    struct message *message =
        charged ? account(session, queue, frame) : find(session, queue, frame->key);
    if (message ? message->writers || message->whole || message->charged != charged : charged)
        return false;
    if (charged) {
        release_data(message);
        message->dropped = true;
        message->is_refused |= frame->status == TBR_FAULT;
    } else if (message) {
        message_free(table_remove(&session->messages, message_key(queue, frame->key)));
    }
    close_offer(session, queue, frame->key);
    receive_queue_deliver(session, queue);
    return true;
}
