/* The calls, and who polls: a caller that waits, and when none has for a moment, a thread. */
#include "tags.h"

#include <errno.h>
#include <time.h>

#include "core/user_memory.h"
#include "util/faults.h"

#define LONGEST_TURN (50 * MILLISECOND)
/* A caller that has called this recently will probably wait next, so the thread keeps out. */
#define LOOK_IN (1 * MILLISECOND)
/* The engine's threads read the other partners' rails. */
#define MOST_DRIVEN 16

/* ---- The queue ---- */

static void fill(struct tbr_request *request, struct message *message)
{
    const struct envelope *envelope = &message->envelope;
    request->connection = message->partner->route.connection;
    request->channel = message->partner->route.channel;
    request->user_data = (uintptr_t)message;
    request->operation = &message->operation;
    request->flags = TBR_PROMPT;
    request->local = &message->envelope;
    if (message->role == ARRIVES) {
        request->opcode = TBR_RECEIVE;
        request->nbytes = sizeof *envelope + TBR_EAGER_BYTES;
    } else if (message->role == LEAVES) {
        request->opcode = TBR_SEND;
        request->flags |= TBR_DELAYED_ACK;
        request->nbytes =
            sizeof *envelope + (envelope->type == CARRIES ? envelope->form.nbytes : 0);
    } else {
        request->opcode = TBR_READ;
        request->channel++;
        request->local = message->receive->memory ? message->receive->memory : message->payload;
        request->nbytes = envelope->form.nbytes;
        request->key = envelope->key;
    }
}

/* Or has the thread that polls do it. */
static void post_all(tbr_tags *tags)
{
    if (tags->is_polling && !list_empty(&tags->unposted))
        tbr_queue_wake(tags->queue);
    struct message *message;
    while (!tags->is_polling && (message = LIST_FIRST(&tags->unposted, struct message, node))) {
        list_remove(&message->node);
        list_append(&tags->posted, &message->node);
        fill(tbr_next_request(tags->queue), message);
        if (!tbr_submit(tags->queue)) {
            tbr_connection_abort(message->partner->route.connection, TBR_NO_MEMORY);
            message_complete(tags, message, TBR_NO_MEMORY, 0);
        }
    }
}

/* Returns whether anything had completed. */
static bool poll_once(tbr_tags *tags, const struct partner *driven, bool drives, unsigned flags)
{
    assert(!tags->is_polling);
    post_all(tags);
    tbr_connection *const *connections = driven ? &driven->route.connection : tags->connections;
    unsigned count = !drives  ? 0
                     : driven ? 1
                              : (unsigned)smaller(tags->connection_count, MOST_DRIVEN);
    tags->is_polling = true;
    pthread_mutex_unlock(&tags->lock);
    uint64_t first = tags->head,
             tail = tbr_poll_many(tags->queue, first, connections, count, flags);
    os_lock(&tags->lock);
    tags->is_polling = false;
    const struct tbr_completion *ring = tbr_completions(tags->queue);
    while (tags->head != tail) {
        const struct tbr_completion *completion = &ring[tags->head++ % TBR_RING_ENTRIES];
        message_complete(tags, (void *)(uintptr_t)completion->user_data, (int)completion->status,
                         completion->value);
    }
    post_all(tags);
    pthread_cond_broadcast(&tags->has_polled);
    return tail != first;
}

/* Takes what the engine has ready. */
static void catch_up(tbr_tags *tags)
{
    post_all(tags);
    for (int round = 0; round < 64 && !tags->is_polling && poll_once(tags, NULL, false, 0);
         round++) {
    }
}

static void sleep_on(pthread_cond_t *condition, tbr_tags *tags, uint64_t nanoseconds)
{
    uint64_t end = os_now() + nanoseconds;
    struct timespec deadline = {(time_t)(end / SECOND), (long)(end % SECOND)};
    pthread_cond_timedwait(condition, &tags->lock, &deadline);
}

/* ---- The thread ---- */

/* A sender may be waiting for it. */
static bool has_unattended_receive(const tbr_tags *tags)
{
    return !tags->waiters && (!list_empty(&tags->receives) || tags->being_read);
}

static void *serve(void *argument)
{
    tbr_tags *tags = argument;
    os_lock(&tags->lock);
    for (uint64_t calls = 0; !tags->is_stopping;) {
        if (calls != tags->calls || (tags->is_polling && !tags->waiters)) {
            calls = tags->calls;
            sleep_on(&tags->has_work, tags, LOOK_IN);
        } else if (has_unattended_receive(tags)) {
            tags->thread_polls = true;
            poll_once(tags, NULL, false, TBR_POLL_LAST | TBR_POLL_SLEEP);
            tags->thread_polls = false;
        } else {
            tags->thread_sleeps = true;
            pthread_cond_wait(&tags->has_work, &tags->lock);
        }
    }
    pthread_mutex_unlock(&tags->lock);
    return NULL;
}

/* Ends each call. */
static void leave(tbr_tags *tags)
{
    post_all(tags);
    tags->calls++;
    if (tags->thread_sleeps && has_unattended_receive(tags)) {
        tags->thread_sleeps = false;
        pthread_cond_signal(&tags->has_work);
    }
    pthread_mutex_unlock(&tags->lock);
}

/* ---- Transfers ---- */

int tbr_tags_send_copy(tbr_tags *tags, uint32_t partner, int64_t tag, const struct tbr_form *form,
                       uintptr_t memory)
{
    os_lock(&tags->lock);
    struct partner *to = &tags->partners[partner];
    int status = send_copy(tags, to, tag, form, (const void *)memory);
    catch_up(tags);
    if (status == TBR_PENDING) /* credit may have come */
        status = send_copy(tags, to, tag, form, (const void *)memory);
    status = to->loss ? to->loss : status;
    leave(tags);
    return status;
}

static struct transfer *transfer_new(tbr_tags *tags, uint64_t number, int64_t partner, int64_t tag,
                                     const struct tbr_form *form, uintptr_t memory)
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (!transfer || !table_insert(&tags->transfers, number, transfer)) {
        free(transfer);
        return NULL;
    }
    *transfer = (struct transfer){.partner = partner < 0 ? NULL : &tags->partners[partner],
                                  .tag = tag,
                                  .memory = (uint8_t *)memory,
                                  .status = TBR_PENDING,
                                  .form = *form};
    list_init(&transfer->node);
    return transfer;
}

bool tbr_tags_send(tbr_tags *tags, uint64_t number, uint32_t partner, int64_t tag,
                   const struct tbr_form *form, uintptr_t memory)
{
    os_lock(&tags->lock);
    struct transfer *send = transfer_new(tags, number, partner, tag, form, memory);
    if (send)
        send_loan(tags, send, number);
    leave(tags);
    return send;
}

bool tbr_tags_receive(tbr_tags *tags, uint64_t number, int32_t partner, int64_t tag,
                      const struct tbr_form *form, uintptr_t memory)
{
    os_lock(&tags->lock);
    struct transfer *receive = transfer_new(tags, number, partner, tag, form, memory);
    if (receive)
        receive_begin(tags, receive);
    if (receive && memory) /* a large one should start at once */
        catch_up(tags);
    leave(tags);
    return receive;
}

/* Another thread may end it whenever the lock is free. */
static int status_of(const tbr_tags *tags, uint64_t number, const struct partner **partner)
{
    const struct transfer *transfer = table_find(&tags->transfers, number);
    *partner = transfer ? transfer->partner : NULL;
    if (!number)
        return tags->leaving ? TBR_PENDING : TBR_OK;
    return transfer ? transfer->status : TBR_CANCELLED;
}

int tbr_tags_wait(tbr_tags *tags, uint64_t number, bool sleeps)
{
    const struct partner *partner;
    os_lock(&tags->lock);
    tags->waiters++;
    if (!sleeps)
        catch_up(tags);
    uint64_t end = os_now() + LONGEST_TURN;
    int status;
    while ((status = status_of(tags, number, &partner)) == TBR_PENDING && sleeps) {
        if (tags->thread_polls)
            tbr_queue_wake(tags->queue);
        if (tags->is_polling)
            sleep_on(&tags->has_polled, tags, LONGEST_TURN);
        else
            sleeps = poll_once(tags, partner, true, TBR_POLL_LAST | TBR_POLL_SLEEP);
        sleeps &= os_now() < end;
    }
    tags->waiters--;
    leave(tags);
    return status;
}

void tbr_tags_cancel(tbr_tags *tags, uint64_t number, bool only_unmatched)
{
    os_lock(&tags->lock);
    catch_up(tags);
    struct transfer *transfer = table_find(&tags->transfers, number);
    if (transfer && transfer->status == TBR_PENDING && !(only_unmatched && transfer->message))
        transfer_cancel(tags, transfer);
    leave(tags);
}

int tbr_tags_report(tbr_tags *tags, uint64_t number, struct tbr_form *form)
{
    os_lock(&tags->lock);
    const struct transfer *transfer = table_find(&tags->transfers, number);
    if (transfer && transfer->message && form)
        *form = transfer->message->envelope.form;
    int partner = transfer && transfer->partner ? (int)(transfer->partner - tags->partners) : -1;
    pthread_mutex_unlock(&tags->lock);
    return partner;
}

static void transfer_free(void *transfer)
{
    free(((struct transfer *)transfer)->message);
    free(transfer);
}

bool tbr_tags_end(tbr_tags *tags, uint64_t number, uintptr_t memory)
{
    os_lock(&tags->lock);
    struct transfer *transfer = table_remove(&tags->transfers, number);
    if (transfer && transfer->status == TBR_PENDING)
        transfer_cancel(tags, transfer);
    leave(tags);
    if (!transfer)
        return true;
    const struct message *kept = transfer->status || transfer->memory ? NULL : transfer->message;
    bool works =
        !kept || !memory || try_copy((void *)memory, kept->payload, kept->envelope.form.nbytes);
    transfer_free(transfer);
    return works;
}

int tbr_tags_loss(tbr_tags *tags, uint32_t partner)
{
    os_lock(&tags->lock);
    int loss = tags->partners[partner].loss;
    pthread_mutex_unlock(&tags->lock);
    return loss;
}

/* ---- Making and freeing ---- */

static void stop(tbr_tags *tags)
{
    os_lock(&tags->lock);
    tags->is_stopping = true;
    pthread_cond_signal(&tags->has_work);
    pthread_mutex_unlock(&tags->lock);
    tbr_queue_wake(tags->queue);
    if (tags->has_thread)
        pthread_join(tags->thread, NULL);
    os_lock(&tags->lock);
    for (size_t at = 0; at < tags->transfers.capacity; at++) {
        struct transfer *transfer = tags->transfers.entries[at].value;
        if (transfer && transfer->status == TBR_PENDING)
            transfer_cancel(tags, transfer);
    }
    post_all(tags);
    while (!list_empty(&tags->posted)) {
        FOR_EACH (struct message, message, &tags->posted, node)
            tbr_cancel(message->operation);
        poll_once(tags, NULL, false, TBR_POLL_LAST);
    }
    pthread_mutex_unlock(&tags->lock);
}

void tbr_tags_free(tbr_tags *tags)
{
    if (tags->queue) {
        stop(tags);
        tbr_queue_free(tags->queue);
    }
    table_clear(&tags->transfers, transfer_free);
    FOR_EACH (struct message, message, &tags->unmatched, node)
        free(message);
    while (tags->partner_count)
        free(tags->partners[--tags->partner_count].inbox);
    pthread_mutex_destroy(&tags->lock);
    pthread_cond_destroy(&tags->has_polled);
    pthread_cond_destroy(&tags->has_work);
    free(tags->partners);
    free(tags->connections);
    free(tags);
}

static bool start(tbr_tags *tags, const struct tbr_partner *partners, uint32_t count)
{
    if (!(tags->partners = calloc(count + 1, sizeof *tags->partners)) ||
        !(tags->connections = calloc(count + 1, sizeof *tags->connections)) ||
        !(tags->queue = tbr_queue_new(tags->engine)))
        return false;
    for (uint32_t at = 0; at < count; tags->partner_count = ++at) {
        tags->partners[at].route = partners[at];
        if (!partners[at].connection) {
            tags->partners[at].status = partners[at].status;
            continue;
        }
        tags->connections[tags->connection_count++] = partners[at].connection;
        if (!partner_listen(tags, &tags->partners[at]))
            return false;
    }
    post_all(tags);
    return tags->has_thread = os_thread_start(&tags->thread, serve, tags);
}

tbr_tags *tbr_tags_new(tbr_engine *engine, uint32_t group, const struct tbr_partner *partners,
                       uint32_t count)
{
    tbr_tags *tags = calloc(1, sizeof *tags);
    if (!tags)
        return NULL;
    faults_install();
    tags->engine = engine;
    tags->group = group;
    tags->transfers.seed = os_random();
    struct list *lists[] = {&tags->receives, &tags->loans, &tags->unmatched, &tags->unposted,
                            &tags->posted};
    for (size_t at = 0; at < sizeof lists / sizeof *lists; at++)
        list_init(lists[at]);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&tags->has_polled, &monotonic);
    pthread_cond_init(&tags->has_work, &monotonic);
    pthread_mutex_init(&tags->lock, NULL);
    if (start(tags, partners, count))
        return tags;
    int error = errno;
    tbr_tags_free(tags);
    errno = error;
    return NULL;
}
