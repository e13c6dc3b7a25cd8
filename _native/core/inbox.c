/* Receiving messages and notifications: in order, whole, and within the credit that we gave.
 *
 * The next message goes straight into a waiting receive's buffer; others into private memory. */
#include <stdlib.h>
#include <string.h>

#include "session.h"

static struct inbox *inbox_of(const struct op *op)
{
    return &op->channel->inboxes[op->request.opcode == TBR_RECEIVE ? MESSAGES : NOTIFICATIONS];
}

static uint64_t message_key(const struct inbox *inbox, uint64_t number)
{
    return number << LANE_BITS | inbox->lane;
}

static struct message *find(const struct session *session, const struct inbox *inbox,
                            uint64_t number)
{
    return table_find(&session->messages, message_key(inbox, number));
}

static bool is_ahead(const struct inbox *inbox, uint64_t number)
{
    return number >= inbox->next_number && number - inbox->next_number <= SESSION_CREDIT_MESSAGES;
}

static void release_data(struct message *message)
{
    if (!message->receive)
        free(message->data);
    message->data = NULL;
    message->receive = NULL;
}

void message_free(void *message)
{
    release_data(message);
    free(message);
}

static uint64_t seam(const struct session *session, uint64_t offset)
{
    return scramble(offset ^ session->seed);
}

static struct message *message_new(struct session *session, struct inbox *inbox, uint64_t number,
                                   uint64_t size)
{
    struct message *message = malloc(sizeof *message);
    if (!message || !table_insert(&session->messages, message_key(inbox, number), message)) {
        free(message);
        session_condemn(session, TBR_NO_MEMORY);
        return NULL;
    }
    *message = (struct message){
        .number = number, .size = size, .seams = seam(session, 0) - seam(session, size)};
    return message;
}

static void bind(struct message *message, struct op *receive)
{
    message->receive = receive;
    message->data = receive->request.local;
}

/* ---- Credit and offers ---- */

static void speak_up(struct session *session, struct inbox *inbox)
{
    list_append_once(&session->due, &inbox->due_node);
}

static bool hold(struct session *session, struct inbox *inbox, uint64_t size)
{
    struct credit *total = &session->held[inbox->lane & 1];
    if (size > LANE_CREDIT_BYTES - inbox->held.bytes ||
        size > SESSION_CREDIT_BYTES - total->bytes || total->messages >= SESSION_CREDIT_MESSAGES)
        return false;
    inbox->held.bytes += size;
    inbox->held.messages++;
    total->bytes += size;
    total->messages++;
    return true;
}

/* Credit goes back in batches, unless an open offer shows that the peer is short of it. */
static void owe(struct session *session, struct inbox *inbox, uint64_t size)
{
    inbox->owed.bytes += size;
    inbox->owed.messages++;
    list_append_once(&session->owing, &inbox->owing_node);
    if (session->open_offers || inbox->owed.bytes >= LANE_CREDIT_BYTES / 8 ||
        inbox->owed.messages > SESSION_CREDIT_MESSAGES / 64)
        speak_up(session, inbox);
}

static void return_credit(struct session *session, struct inbox *inbox)
{
    struct stripe *stripe = stripe_new(session, NULL, FRAME_CREDIT);
    stripe->frame.lane = inbox->lane;
    stripe->frame.key = inbox->owed.messages;
    stripe->frame.size = inbox->owed.bytes;
    struct credit *accounts[] = {&inbox->held, &session->held[inbox->lane & 1]};
    for (int at = 0; at < 2; at++) {
        accounts[at]->bytes -= inbox->owed.bytes;
        accounts[at]->messages -= inbox->owed.messages;
    }
    inbox->owed = (struct credit){0};
    list_remove(&inbox->owing_node);
    stripe_dispatch(session, stripe);
}

static void grant(struct session *session, struct inbox *inbox)
{
    struct stripe *stripe = stripe_new(session, NULL, FRAME_GRANT);
    stripe->frame.lane = inbox->lane;
    stripe->frame.offset = inbox->offer.id;
    inbox->offer.grant_due = false;
    stripe_dispatch(session, stripe);
}

void inboxes_speak(struct session *session)
{
    struct inbox *inbox;
    while ((inbox = LIST_FIRST(&session->due, struct inbox, due_node)) &&
           stripes_have_room(session, false)) {
        if (inbox->offer.grant_due)
            grant(session, inbox);
        else if (inbox->owed.messages)
            return_credit(session, inbox);
        else
            list_remove(&inbox->due_node);
    }
}

static void close_offer(struct session *session, struct inbox *inbox, uint64_t number)
{
    if (inbox->offer.open && inbox->offer.number == number) {
        inbox->offer.open = false;
        session->open_offers--;
    }
}

/* ---- Delivery ---- */

static void conclude(struct session *session, struct op *receive, int status, uint64_t size)
{
    list_remove(&receive->queue_node);
    receive->status = status;
    receive->value = size;
    op_report(session, receive);
}

static void consume(struct session *session, struct inbox *inbox, struct message *message)
{
    table_remove(&session->messages, message_key(inbox, inbox->next_number++));
    if (message->charged)
        owe(session, inbox, message->size);
    message_free(message);
}

static void accept_offer(struct session *session, struct inbox *inbox, struct op *receive)
{
    struct message *message = message_new(session, inbox, inbox->offer.number, inbox->offer.size);
    if (!message)
        return;
    bind(message, receive);
    close_offer(session, inbox, message->number);
    inbox->offer.grant_due = true;
    speak_up(session, inbox);
}

/* Returns whether the next receive, or the next message, has come to the front. */
static bool deliver_one(struct session *session, struct inbox *inbox)
{
    struct message *message = find(session, inbox, inbox->next_number);
    struct op *receive = LIST_FIRST(&inbox->receives, struct op, queue_node);
    bool offered = !message && inbox->offer.open && inbox->offer.number == inbox->next_number;
    uint64_t size = message ? message->size : inbox->offer.size;
    if (message && message->dropped) {
        consume(session, inbox, message);
    } else if (!receive) {
        return false;
    } else if (!(message && message->whole) &&
               (session->finished || (session->peer_closed && !message))) {
        if (message)
            release_data(message);
        conclude(session, receive, session->finished ? session->verdict : TBR_CLOSED, 0);
    } else if ((message || offered) && size > receive->request.nbytes) {
        conclude(session, receive, TBR_TOO_BIG, size);
    } else if (message && message->whole) {
        if (!message->receive && size)
            memcpy(receive->request.local, message->data, size);
        consume(session, inbox, message);
        conclude(session, receive, TBR_OK, size);
    } else {
        if (offered)
            accept_offer(session, inbox, receive);
        return false;
    }
    return true;
}

void inbox_deliver(struct session *session, struct inbox *inbox)
{
    while (deliver_one(session, inbox)) {
    }
}

/* Nothing more will arrive. */
void inboxes_wake(struct session *session)
{
    for (size_t at = 0; at < session->channels.capacity; at++) {
        struct channel *channel = session->channels.entries[at].value;
        for (int kind = 0; channel && kind < LANE_KINDS; kind++)
            inbox_deliver(session, &channel->inboxes[kind]);
    }
}

void inbox_post(struct channel *channel, struct op *op)
{
    op->channel = channel;
    list_append(&inbox_of(op)->receives, &op->queue_node);
    inbox_deliver(channel->session, inbox_of(op));
}

static struct message *message_filling(const struct op *op)
{
    struct message *message = find(op->channel->session, inbox_of(op), inbox_of(op)->next_number);
    return message && message->receive == op ? message : NULL;
}

bool inbox_is_filling(const struct op *op)
{
    return message_filling(op) != NULL;
}

/* The message goes on into private memory, and the next receive finds it there. */
static void unbind(struct session *session, struct message *message)
{
    uint8_t *copy = malloc(message->size + 1);
    if (!copy)
        session_condemn(session, TBR_NO_MEMORY);
    else if (message->landed || message->writers)
        memcpy(copy, message->data, message->size);
    for (unsigned at = 0; at < session->link_count; at++) {
        struct link *link = session->links[at];
        if (link->intake.placement.message != message)
            continue;
        if (copy)
            link->intake.placement.target = copy + link->intake.frame.offset;
        else
            intake_divert(link);
    }
    message->data = copy;
    message->receive = NULL;
}

void inbox_cancel(struct op *op)
{
    struct session *session = op->channel->session;
    struct inbox *inbox = inbox_of(op);
    struct message *message = message_filling(op);
    if (message)
        unbind(session, message);
    conclude(session, op, TBR_CANCELLED, 0);
    inbox_deliver(session, inbox);
}

/* ---- The peer's stripes. NULL or false means that the session must end. ---- */

/* Finds or makes the message that a stripe speaks of, and charges it once. */
static struct message *account(struct session *session, struct inbox *inbox,
                               const struct frame *frame)
{
    if (!is_ahead(inbox, frame->key))
        return NULL;
    struct message *message = find(session, inbox, frame->key);
    bool charges = (frame->flags & FLAG_CHARGED) && !(message && message->charged);
    if (message ? message->size != frame->size || message->whole || message->dropped : !charges)
        return NULL;
    if (charges && !hold(session, inbox, frame->size))
        return NULL;
    if (!message && !(message = message_new(session, inbox, frame->key, frame->size)))
        return NULL;
    message->charged |= charges;
    close_offer(session, inbox, frame->key);
    return message;
}

struct message *inbox_admit(struct session *session, struct inbox *inbox, const struct frame *frame)
{
    if (frame->offset > frame->size || frame->length > frame->size - frame->offset)
        return NULL;
    struct message *message = account(session, inbox, frame);
    if (!message || message->data || message->receive)
        return message;
    struct op *receive = LIST_FIRST(&inbox->receives, struct op, queue_node);
    if (receive && message->number == inbox->next_number &&
        message->size <= receive->request.nbytes) {
        bind(message, receive);
    } else if (!(message->data = malloc(message->size + 1))) {
        session_condemn(session, TBR_NO_MEMORY);
        return NULL;
    }
    inbox_deliver(session, inbox);
    return message;
}

void inbox_landed(struct session *session, struct inbox *inbox, struct message *message,
                  const struct frame *frame)
{
    message->landed += frame->length;
    message->seams += seam(session, frame->offset + frame->length) - seam(session, frame->offset);
    if (message->landed < message->size)
        return;
    /* Stripes that overlap would leave a gap, and show the application uninitialised memory. */
    if (message->landed > message->size || message->seams || message->writers) {
        session_condemn(session, TBR_PEER_FAULTY);
        return;
    }
    message->whole = true;
    inbox_deliver(session, inbox);
}

bool inbox_take_offer(struct session *session, struct inbox *inbox, const struct frame *frame)
{
    if ((inbox->lane & 1) == NOTIFICATIONS && frame->size != sizeof(struct tbr_notification))
        return false;
    /* The message may have found credit, and overtaken its offer. */
    if (is_ahead(inbox, frame->key) && !find(session, inbox, frame->key) &&
        frame->offset >= inbox->offer.id) {
        session->open_offers += !inbox->offer.open;
        inbox->offer.number = frame->key;
        inbox->offer.size = frame->size;
        inbox->offer.id = frame->offset;
        inbox->offer.open = true;
        inbox->offer.grant_due = false;
        inbox_deliver(session, inbox);
    }
    struct inbox *owing;
    while ((owing = LIST_FIRST(&session->owing, struct inbox, owing_node))) {
        list_remove(&owing->owing_node);
        speak_up(session, owing);
    }
    return true;
}

bool inbox_take_drop(struct session *session, struct inbox *inbox, const struct frame *frame)
{
    bool charged = frame->flags & FLAG_CHARGED;
    struct message *message =
        charged ? account(session, inbox, frame) : find(session, inbox, frame->key);
    if (message ? message->writers || message->whole || message->charged != charged : charged)
        return false;
    if (charged) {
        release_data(message);
        message->dropped = true;
    } else if (message) {
        message_free(table_remove(&session->messages, message_key(inbox, frame->key)));
    }
    close_offer(session, inbox, frame->key);
    inbox_deliver(session, inbox);
    return true;
}
