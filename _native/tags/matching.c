/* What is sent, and which receive gets it. Every function here is entered with the lock. */
#include "core/user_memory.h"
#include "tags.h"

/* Of copies that no receive has taken. Each costs its bytes and a little more. */
#define CREDIT (3 * MIB)
#define COST_OF_A_COPY 256
/* A partner that has more waiting here is dropped. */
#define MOST_PENDING (1u << 20)

static struct message *message_new(struct partner *partner, size_t nbytes)
{
    struct message *message = malloc(sizeof *message + nbytes);
    if (message) {
        *message = (struct message){.partner = partner};
        list_init(&message->node);
    }
    return message;
}

/* The failure of its inbox then ends its transfers. */
static void drop(struct partner *partner, int status)
{
    tbr_connection_abort(partner->route.connection, status);
}

static uint64_t cost_of(const struct tbr_form *form)
{
    return form->nbytes + COST_OF_A_COPY;
}

/* ---- Sending ---- */

static void dispatch(tbr_tags *tags, struct message *message)
{
    struct partner *partner = message->partner;
    message->role = LEAVES;
    message->envelope.group = tags->group;
    message->envelope.taken = partner->taken_told = partner->taken;
    tags->leaving++;
    list_append(&tags->unposted, &message->node);
}

int send_copy(tbr_tags *tags, struct partner *partner, int64_t tag, const struct tbr_form *form,
              const void *memory)
{
    if (partner->status)
        return partner->status;
    if (form->nbytes > TBR_EAGER_BYTES ||
        partner->spent - partner->taken_by_it + cost_of(form) > CREDIT)
        return TBR_PENDING;
    struct message *message = message_new(partner, form->nbytes);
    if (!message)
        return TBR_NO_MEMORY;
    if (form->nbytes && !try_copy(message->payload, memory, form->nbytes)) {
        free(message);
        return TBR_FAULT;
    }
    message->envelope = (struct envelope){CARRIES, .tag = tag, .form = *form};
    partner->spent += cost_of(form);
    dispatch(tags, message);
    return TBR_OK;
}

void send_loan(tbr_tags *tags, struct transfer *send, uint64_t number)
{
    struct partner *partner = send->partner;
    struct message *message = partner->status ? NULL : message_new(partner, 0);
    uint64_t key = os_random() | 1;
    if (!message || tbr_register(tags->engine, key, send->memory, send->form.nbytes, 0,
                                 TBR_MAY_READ, partner->route.connection)) {
        free(message);
        send->status = partner->status ? partner->status : TBR_NO_MEMORY;
        return;
    }
    send->key = key;
    list_append(&tags->loans, &send->node);
    message->envelope = (struct envelope){LENDS, .tag = send->tag, .number = number, .key = key,
                                          .form = send->form};
    dispatch(tags, message);
}

/* For a loan, or with the number 0 for credit alone. */
static void send_receipt(tbr_tags *tags, struct partner *partner, uint64_t number, int status)
{
    struct message *message = message_new(partner, 0);
    if (!message) {
        drop(partner, TBR_NO_MEMORY);
        return;
    }
    message->envelope = (struct envelope){RECEIPT, (uint8_t)status, .number = number};
    partner->pending++;
    dispatch(tags, message);
}

/* ---- Ending ---- */

static void finish(tbr_tags *tags, struct transfer *transfer, int status)
{
    list_remove(&transfer->node);
    if (transfer->key)
        tbr_unregister(tags->engine, transfer->key);
    transfer->key = 0;
    transfer->status = status;
}

/* The sender hears of it as `told`. */
static void finish_receive(tbr_tags *tags, struct transfer *receive, int status, int told)
{
    const struct envelope *envelope = &receive->message->envelope;
    struct partner *partner = receive->partner;
    partner->pending--;
    partner->taken += envelope->type == CARRIES ? cost_of(&envelope->form) : 0;
    if (envelope->type == LENDS || partner->taken - partner->taken_told > CREDIT / 4)
        send_receipt(tags, partner, envelope->type == LENDS ? envelope->number : 0, told);
    finish(tags, receive, status);
}

void transfer_cancel(tbr_tags *tags, struct transfer *transfer)
{
    struct message *message = transfer->message;
    if (!message) {
        finish(tags, transfer, TBR_CANCELLED);
        return;
    }
    finish_receive(tags, transfer, TBR_CANCELLED, TBR_CANCELLED);
    tags->being_read--;
    /* Its completion frees it. */
    if (message->operation) {
        tbr_cancel(message->operation);
        transfer->message = NULL;
        message->receive = NULL;
    } else {
        list_remove(&message->node);
    }
}

static bool has_left(int status)
{
    return status >= TBR_CLOSED && status <= TBR_PEER_ABORTED;
}

/* One that has merely left does not fail a receive that another may still satisfy. */
static void fail_if_hopeless(tbr_tags *tags, struct transfer *transfer)
{
    struct partner *culprit = transfer->partner;
    for (uint32_t at = 0; !transfer->partner && at < tags->partner_count; at++) {
        struct partner *partner = &tags->partners[at];
        bool is_worse = partner->status && !has_left(partner->status);
        if (!culprit || is_worse || has_left(culprit->status))
            culprit = partner;
    }
    if (culprit && culprit->status) {
        transfer->partner = culprit;
        finish(tags, transfer, culprit->status);
    }
}

static void lose(tbr_tags *tags, struct partner *partner, int status)
{
    partner->status = status;
    struct list *lists[] = {&tags->receives, &tags->loans};
    for (int at = 0; at < 2; at++)
        FOR_EACH (struct transfer, transfer, lists[at], node)
            fail_if_hopeless(tags, transfer);
}

/* ---- Matching ---- */

static bool is_raw(const struct tbr_form *form)
{
    return form->is_flat && !strncmp(form->dtype, "uint8", sizeof form->dtype);
}

/* Fewer rows fit too. */
static bool fits(const struct tbr_form *sent, const struct tbr_form *room)
{
    if (sent->nbytes > room->nbytes ||
        !(is_raw(sent) || is_raw(room) || !memcmp(sent->dtype, room->dtype, sizeof room->dtype)))
        return false;
    if (sent->is_flat || room->is_flat || !sent->nbytes)
        return true;
    unsigned skipped = sent->count != room->count && sent->axes, axes = sent->axes - skipped;
    return axes <= room->axes && !memcmp(sent->lengths + skipped, room->lengths + room->axes - axes,
                                         axes * sizeof *room->lengths);
}

static bool matches(const tbr_tags *tags, const struct transfer *receive,
                    const struct message *message)
{
    return receive->tag == message->envelope.tag && message->envelope.group == tags->group &&
           (!receive->partner || receive->partner == message->partner);
}

/* A message that does not fit is dropped. */
static void deliver(tbr_tags *tags, struct transfer *receive, struct message *message)
{
    list_remove(&receive->node);
    list_remove(&message->node);
    receive->partner = message->partner;
    receive->message = message;
    size_t nbytes = message->envelope.form.nbytes;
    if (!fits(&message->envelope.form, &receive->form)) {
        finish_receive(tags, receive, TBR_DOES_NOT_FIT, TBR_OK);
    } else if (message->envelope.type == CARRIES || !nbytes) {
        bool works = !receive->memory || try_copy(receive->memory, message->payload, nbytes);
        finish_receive(tags, receive, works ? TBR_OK : TBR_FAULT, TBR_OK);
    } else if (!receive->memory && !(message = realloc(message, sizeof *message + nbytes))) {
        finish_receive(tags, receive, TBR_NO_MEMORY, TBR_CANCELLED);
    } else {
        receive->message = message;
        message->role = IS_READ;
        message->receive = receive;
        tags->being_read++;
        list_append(&tags->unposted, &message->node);
    }
}

void receive_begin(tbr_tags *tags, struct transfer *receive)
{
    FOR_EACH (struct message, message, &tags->unmatched, node) {
        if (matches(tags, receive, message)) {
            deliver(tags, receive, message);
            return;
        }
    }
    list_append(&tags->receives, &receive->node);
    fail_if_hopeless(tags, receive);
}

/* ---- Arriving ---- */

bool partner_listen(tbr_tags *tags, struct partner *partner)
{
    if (!partner->inbox && !(partner->inbox = message_new(partner, TBR_EAGER_BYTES)))
        return false;
    partner->inbox->role = ARRIVES;
    list_append(&tags->unposted, &partner->inbox->node);
    return true;
}

static void take_receipt(tbr_tags *tags, const struct partner *partner,
                         const struct envelope *receipt)
{
    struct transfer *send = table_find(&tags->transfers, receipt->number);
    if (send && send->key && send->partner == partner)
        finish(tags, send,
               !receipt->status               ? TBR_OK
               : receipt->status == TBR_FAULT ? TBR_FAULT
                                              : TBR_NO_REGION);
}

/* Returns why the partner must be dropped, if it must. */
static int take_envelope(tbr_tags *tags, struct partner *partner, uint64_t size)
{
    const struct envelope *envelope = &partner->inbox->envelope;
    if (size < sizeof *envelope || !envelope->type || envelope->type > RECEIPT ||
        envelope->form.axes > TBR_FORM_AXES || envelope->taken > partner->spent)
        return TBR_PEER_FAULTY;
    size_t nbytes = size - sizeof *envelope;
    if (nbytes != (envelope->type == CARRIES ? envelope->form.nbytes : 0))
        return TBR_PEER_FAULTY;
    partner->taken_by_it = larger(partner->taken_by_it, envelope->taken);
    if (envelope->type == RECEIPT) {
        take_receipt(tags, partner, envelope);
        return TBR_OK;
    }
    partner->arrived += envelope->type == CARRIES ? cost_of(&envelope->form) : 0;
    if (partner->arrived - partner->taken > CREDIT || ++partner->pending > MOST_PENDING)
        return TBR_PEER_FAULTY;
    struct message *message = message_new(partner, nbytes);
    if (!message)
        return TBR_NO_MEMORY;
    message->envelope = *envelope;
    memcpy(message->payload, partner->inbox->payload, nbytes);
    FOR_EACH (struct transfer, receive, &tags->receives, node) {
        if (matches(tags, receive, message)) {
            deliver(tags, receive, message);
            return TBR_OK;
        }
    }
    list_append(&tags->unmatched, &message->node);
    return TBR_OK;
}

static void take_arrival(tbr_tags *tags, struct partner *partner, int status, uint64_t nbytes)
{
    if (status && status != TBR_TOO_BIG) {
        lose(tags, partner, status);
    } else if ((status = status ? TBR_PEER_FAULTY : take_envelope(tags, partner, nbytes))) {
        drop(partner, status);
        lose(tags, partner, status);
    } else if (!tags->is_stopping) {
        partner_listen(tags, partner);
    }
}

void message_complete(tbr_tags *tags, struct message *message, int status, uint64_t nbytes)
{
    struct partner *partner = message->partner;
    message->operation = 0;
    list_remove(&message->node);
    if (message->role == ARRIVES) {
        take_arrival(tags, partner, status, nbytes);
    } else if (message->role == LEAVES) {
        tags->leaving--;
        partner->pending -= message->envelope.type == RECEIPT;
        if (status && message->envelope.type == CARRIES)
            partner->loss = status;
        free(message);
    } else if (message->receive) {
        tags->being_read--;
        finish_receive(tags, message->receive, status, status);
    } else {
        free(message);
    }
}
