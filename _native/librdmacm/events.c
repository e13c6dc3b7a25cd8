/* Event channels. A channel's descriptor counts its events. */
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

#include "manager.h"

struct event {
    struct rdma_cm_event cm;
    struct list node;
    struct host_packet report;
};

static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

EXPORTED struct rdma_event_channel *rdma_create_event_channel(void)
{
    struct channel *channel = default_domain() ? malloc(sizeof *channel) : NULL;
    if (!channel || (channel->cm.fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)) < 0) {
        free(channel);
        return NULL;
    }
    list_init(&channel->events);
    channel->users = 0;
    return &channel->cm;
}

/* Programs destroy it before its ids, or while a thread still waits on it. So its memory stays,
 * unless it is known to be unused. */
EXPORTED void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    if (!channel)
        return;
    pthread_mutex_lock(&manager_lock);
    close(channel->fd);
    channel->fd = -1;
    bool is_unused = !((struct channel *)channel)->users;
    pthread_mutex_unlock(&manager_lock);
    if (is_unused)
        free(channel);
}

/* ---- Queueing. All of this needs the lock. ---- */

static void append(struct rdma_event_channel *channel, struct event *event)
{
    list_append(&((struct channel *)channel)->events, &event->node);
    eventfd_write(channel->fd, 1);
}

/* Moves the id's events, and a listener's requests, to the list. */
static void withdraw(struct id *id, struct list *withdrawn)
{
    struct channel *channel = (struct channel *)id->cm.channel;
    for (struct list *node = channel->events.next, *next; node != &channel->events; node = next) {
        next = node->next;
        struct event *event = CONTAINER_OF(node, struct event, node);
        struct id *subject = id_of(event->cm.id);
        if (subject != id && subject->listener != id)
            continue;
        list_remove(node);
        list_append(withdrawn, node);
        /* The program may have left the descriptor blocking. */
        preadv2(channel->cm.fd, &(struct iovec){&(uint64_t){0}, sizeof(uint64_t)}, 1, -1,
                RWF_NOWAIT);
    }
}

static void use_channel(struct id *id, struct rdma_event_channel *channel)
{
    ((struct channel *)id->cm.channel)->users--;
    id->cm.channel = channel;
    if (channel)
        ((struct channel *)channel)->users++;
}

static struct event *event_new(struct id *id, const struct host_packet *report)
{
    struct event *event = id ? malloc(sizeof *event) : NULL;
    if (!event)
        return NULL;
    *event = (struct event){{&id->cm, .event = report->kind, .status = report->status},
                            .report = *report};
    append(id->cm.channel, event);
    return event;
}

static struct id *new_request(struct id *listener, const struct host_packet *report)
{
    struct id *id =
        listener ? id_new(listener->cm.channel, listener->cm.context, listener->cm.ps, report->id)
                 : NULL;
    if (id) {
        id->listener = listener;
        id->stage = BOUND;
        id->cm.qp_type = listener->cm.qp_type;
        address_unpack(&report->local, &id->cm.route.addr.src_storage);
        address_unpack(&report->remote, &id->cm.route.addr.dst_storage);
    }
    return id;
}

void events_take_report(const struct host_packet *report)
{
    pthread_mutex_lock(&manager_lock);
    bool is_request = report->kind == RDMA_CM_EVENT_CONNECT_REQUEST;
    struct id *id =
        is_request ? new_request(id_find(report->listener), report) : id_find(report->id);
    event_new(id, report);
    pthread_mutex_unlock(&manager_lock);
    if (is_request && !id)
        tbr_host_tell(&(struct host_packet){.kind = REQUEST_DESTROY, .id = report->id});
}

int events_add(struct id *id, enum rdma_cm_event_type type, int status)
{
    pthread_mutex_lock(&manager_lock);
    bool is_added = event_new(id, &(struct host_packet){.kind = type, .status = status});
    pthread_mutex_unlock(&manager_lock);
    return fail(is_added ? 0 : ENOMEM);
}

static void await_acknowledgements(struct id *id)
{
    while (id->unacknowledged)
        pthread_cond_wait(&acknowledged, &manager_lock);
}

void events_forget(struct id *id)
{
    struct list withdrawn;
    list_init(&withdrawn);
    pthread_mutex_lock(&manager_lock);
    list_remove(&id->node);
    withdraw(id, &withdrawn);
    await_acknowledgements(id);
    use_channel(id, NULL);
    pthread_mutex_unlock(&manager_lock);
    for (struct event *event; (event = LIST_FIRST(&withdrawn, struct event, node)); free(event)) {
        list_remove(&event->node);
        /* The program has never seen this request's id. */
        if (event->cm.event == RDMA_CM_EVENT_CONNECT_REQUEST)
            rdma_destroy_id(event->cm.id);
    }
}

EXPORTED int rdma_migrate_id(struct rdma_cm_id *cm, struct rdma_event_channel *channel)
{
    struct id *id = id_of(cm);
    struct rdma_event_channel *own = id->is_synchronous ? cm->channel : NULL;
    bool is_synchronous = !channel;
    if (is_synchronous && own)
        return fail(EINVAL);
    if (!channel && !(channel = rdma_create_event_channel()))
        return -1;
    if (own && cm->event) {
        rdma_ack_cm_event(cm->event);
        cm->event = NULL;
    }
    struct list withdrawn;
    list_init(&withdrawn);
    pthread_mutex_lock(&manager_lock);
    withdraw(id, &withdrawn);
    use_channel(id, channel);
    id->is_synchronous = is_synchronous;
    for (struct event *event; (event = LIST_FIRST(&withdrawn, struct event, node));) {
        list_remove(&event->node);
        use_channel(id_of(event->cm.id), channel);
        append(channel, event);
    }
    await_acknowledgements(id);
    pthread_mutex_unlock(&manager_lock);
    rdma_destroy_event_channel(own);
    return 0;
}

/* ---- Taking ---- */

static void learn_peer(struct id *id, const struct host_packet *report)
{
    id->theirs = report->terms;
    id->stage = HAS_PEER;
    memcpy(id->cm.route.addr.addr.ibaddr.dgid.raw, report->gid, sizeof report->gid);
    id_use_device(id);
    id_fill_path(id);
}

/* As on a card, private data arrives padded to the most that its message holds. */
static void describe(struct event *event, enum message message)
{
    struct id *id = id_of(event->cm.id);
    const struct host_terms *terms = &event->report.terms;
    uint8_t nbytes = most_private_bytes(id, message);
    if (is_reliable(id)) {
        event->cm.param.conn =
            (struct rdma_conn_param){terms->private_data,    nbytes,
                                     terms->initiator_depth, terms->responder_resources,
                                     terms->flow_control,    terms->retry_count,
                                     terms->rnr_retry_count, terms->srq,
                                     terms->qp_num};
        return;
    }
    event->cm.param.ud = (struct rdma_ud_param){.private_data = terms->private_data, nbytes};
    if (message == REPLY) {
        event->cm.param.ud.ah_attr = path_to_peer(id);
        event->cm.param.ud.qp_num = terms->qp_num;
        event->cm.param.ud.qkey = RDMA_UDP_QKEY;
    }
}

/* With a queue pair of ours, the reply is answered here, and the program sees only the outcome. */
static void take_reply(struct event *event)
{
    struct id *id = id_of(event->cm.id);
    learn_peer(id, &event->report);
    describe(event, REPLY);
    if (is_reliable(id) && !id->cm.qp)
        return;
    event->cm.event = RDMA_CM_EVENT_ESTABLISHED;
    if (is_reliable(id) &&
        (pair_connect(id) || id_ask(id, REQUEST_ESTABLISH, &(struct host_packet){0}))) {
        event->cm.event = RDMA_CM_EVENT_CONNECT_ERROR;
        event->cm.status = -errno;
        rdma_reject(&id->cm, NULL, 0);
    }
}

static void take(struct event *event, bool listener_is_synchronous)
{
    struct id *id = id_of(event->cm.id);
    if (event->cm.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        learn_peer(id, &event->report);
        describe(event, REQUEST);
        if (listener_is_synchronous)
            rdma_migrate_id(&id->cm, NULL);
    } else if (event->cm.event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
        take_reply(event);
    } else if (event->cm.event == RDMA_CM_EVENT_REJECTED) {
        describe(event, REJECTION);
        event->cm.event = is_reliable(id) ? RDMA_CM_EVENT_REJECTED : RDMA_CM_EVENT_UNREACHABLE;
        pair_fail(id);
    }
}

static void count_waiter(struct rdma_event_channel *channel, int change)
{
    pthread_mutex_lock(&manager_lock);
    ((struct channel *)channel)->users += change;
    pthread_mutex_unlock(&manager_lock);
}

/* Returns the oldest, with its listener if it is a request. */
static struct event *next_event(struct channel *channel, bool *listener_is_synchronous)
{
    struct event *event = NULL;
    for (eventfd_t count; !event && !eventfd_read(channel->cm.fd, &count);) {
        pthread_mutex_lock(&manager_lock);
        if ((event = LIST_FIRST(&channel->events, struct event, node))) {
            struct id *id = id_of(event->cm.id);
            list_remove(&event->node);
            if (id->listener) {
                event->cm.listen_id = &id->listener->cm;
                id->cm.context = id->listener->cm.context;
                *listener_is_synchronous = id->listener->is_synchronous;
            }
            /* The id of a request may be destroyed before that is acknowledged. */
            id->unacknowledged += !id->listener;
            id->listener = NULL;
        }
        pthread_mutex_unlock(&manager_lock);
    }
    return event;
}

EXPORTED int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **taken)
{
    if (!taken)
        return fail(EINVAL);
    bool listener_is_synchronous = false;
    count_waiter(channel, 1);
    struct event *event = next_event((struct channel *)channel, &listener_is_synchronous);
    count_waiter(channel, -1);
    if (!event)
        return -1;
    take(event, listener_is_synchronous);
    *taken = &event->cm;
    return 0;
}

EXPORTED int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    if (!event)
        return fail(EINVAL);
    const struct event *ours = (struct event *)event;
    pthread_mutex_lock(&manager_lock);
    if (ours->report.kind != RDMA_CM_EVENT_CONNECT_REQUEST)
        id_of(event->id)->unacknowledged--;
    pthread_cond_broadcast(&acknowledged);
    pthread_mutex_unlock(&manager_lock);
    free(event);
    return 0;
}

int events_await(struct id *id)
{
    struct rdma_cm_id *cm = &id->cm;
    if (!id->is_synchronous)
        return 0;
    if (cm->event)
        rdma_ack_cm_event(cm->event);
    cm->event = NULL;
    if (rdma_get_cm_event(cm->channel, &cm->event))
        return -1;
    return fail(cm->event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : abs(cm->event->status));
}

EXPORTED const char *rdma_event_str(enum rdma_cm_event_type type)
{
#define NAME(name) [RDMA_CM_EVENT_##name] = "RDMA_CM_EVENT_" #name
    static const char *const names[] = {
        NAME(ADDR_RESOLVED),   NAME(ADDR_ERROR),       NAME(ROUTE_RESOLVED), NAME(ROUTE_ERROR),
        NAME(CONNECT_REQUEST), NAME(CONNECT_RESPONSE), NAME(CONNECT_ERROR),  NAME(UNREACHABLE),
        NAME(REJECTED),        NAME(ESTABLISHED),      NAME(DISCONNECTED),   NAME(DEVICE_REMOVAL),
        NAME(MULTICAST_JOIN),  NAME(MULTICAST_ERROR),  NAME(ADDR_CHANGE),    NAME(TIMEWAIT_EXIT)};
    return (size_t)type < sizeof names / sizeof *names ? names[type] : "UNKNOWN EVENT";
}
