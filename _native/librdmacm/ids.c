/* Ids: making, binding and resolving them. */
#include "manager.h"

enum { DEFAULT_PKEY = 0xffff, DEFAULT_ACK_TIMEOUT = 19, HOP_LIMIT = 64 };

pthread_mutex_t manager_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t opening_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list ids = {&ids, &ids};
static uint64_t last_number;
static struct ibv_pd *domain;

static void forget_in_child(void)
{
    pthread_mutex_init(&manager_lock, NULL);
    pthread_mutex_init(&opening_lock, NULL);
    list_remove(&ids);
    domain = NULL;
}

__attribute__((constructor)) static void guard_against_fork(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* ---- The device ---- */

struct ibv_pd *default_domain(void)
{
    pthread_mutex_lock(&opening_lock);
    struct ibv_device **devices = domain ? NULL : ibv_get_device_list(NULL);
    struct ibv_context *context = devices ? ibv_open_device(*devices) : NULL;
    if (context) {
        tbr_host_on_event(events_take_report);
        domain = ibv_alloc_pd(context);
    }
    ibv_free_device_list(devices);
    struct ibv_pd *opened = domain;
    pthread_mutex_unlock(&opening_lock);
    return opened;
}

EXPORTED struct ibv_context **rdma_get_devices(int *count)
{
    struct ibv_pd *pd = default_domain();
    struct ibv_context **list = pd ? calloc(2, sizeof *list) : NULL;
    if (list)
        list[0] = pd->context;
    if (count)
        *count = list != NULL;
    return list;
}

EXPORTED void rdma_free_devices(struct ibv_context **list)
{
    free(list);
}

int id_use_device(struct id *id)
{
    struct rdma_ib_addr *address = &id->cm.route.addr.addr.ibaddr;
    if (!domain)
        return fail(EIO);
    id->cm.verbs = domain->context;
    id->cm.pd = id->cm.pd ? id->cm.pd : domain;
    id->cm.port_num = 1;
    address->pkey = DEFAULT_PKEY;
    return ibv_query_gid(id->cm.verbs, 1, 0, &address->sgid);
}

void id_fill_path(struct id *id)
{
    const struct rdma_ib_addr *address = &id->cm.route.addr.addr.ibaddr;
    id->path = (struct ibv_sa_path_rec){.dgid = address->dgid,
                                        .sgid = address->sgid,
                                        .hop_limit = HOP_LIMIT,
                                        .traffic_class = id->traffic_class,
                                        .reversible = 1,
                                        .numb_path = 1,
                                        .pkey = address->pkey,
                                        .mtu = IBV_MTU_4096};
    id->cm.route.path_rec = &id->path;
    id->cm.route.num_paths = 1;
}

/* ---- Making and destroying ---- */

struct id *id_new(struct rdma_event_channel *channel, void *context, enum rdma_port_space space,
                  uint64_t number)
{
    struct id *id = malloc(sizeof *id);
    if (!id)
        return NULL;
    bool has_datagrams = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;
    *id = (struct id){.cm = {.channel = channel,
                             .context = context,
                             .ps = space,
                             .qp_type = has_datagrams ? IBV_QPT_UD : IBV_QPT_RC},
                      .number = number,
                      .ack_timeout = DEFAULT_ACK_TIMEOUT,
                      .ours.port_space = (uint16_t)space};
    list_append(&ids, &id->node);
    ((struct channel *)channel)->users++;
    return id;
}

struct id *id_find(uint64_t number)
{
    for (struct list *node = ids.previous; node != &ids; node = node->previous)
        if (CONTAINER_OF(node, struct id, node)->number == number)
            return CONTAINER_OF(node, struct id, node);
    return NULL;
}

int id_ask(struct id *id, enum request_kind kind, struct host_packet *packet)
{
    packet->kind = kind;
    packet->id = id->number;
    return fail(tbr_host_ask(packet));
}

EXPORTED int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **made,
                            void *context, enum rdma_port_space space)
{
    if (space != RDMA_PS_TCP && space != RDMA_PS_UDP && space != RDMA_PS_IB &&
        space != RDMA_PS_IPOIB)
        return fail(EINVAL);
    struct rdma_event_channel *own = channel ? NULL : rdma_create_event_channel();
    if (channel ? !default_domain() : !own)
        return -1;
    pthread_mutex_lock(&manager_lock);
    struct id *id = id_new(own ? own : channel, context, space, ++last_number);
    pthread_mutex_unlock(&manager_lock);
    if (!id) {
        rdma_destroy_event_channel(own);
        return fail(ENOMEM);
    }
    id->is_synchronous = own;
    *made = &id->cm;
    return 0;
}

EXPORTED int rdma_destroy_id(struct rdma_cm_id *cm)
{
    struct id *id = id_of(cm);
    if (id->stage != NEW)
        id_ask(id, REQUEST_DESTROY, &(struct host_packet){0});
    if (cm->event)
        rdma_ack_cm_event(cm->event);
    events_forget(id);
    if (id->is_synchronous)
        rdma_destroy_event_channel(cm->channel);
    free(id->for_requests);
    free(id);
    return 0;
}

EXPORTED int rdma_set_option(struct rdma_cm_id *cm, int level, int name, void *value, size_t nbytes)
{
    struct id *id = id_of(cm);
    if (level != RDMA_OPTION_ID || name < 0 || name > RDMA_OPTION_ID_ACK_TIMEOUT)
        return fail(ENOSYS);
    bool is_byte = name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT;
    if (nbytes != (is_byte ? 1 : sizeof(int)))
        return fail(EINVAL);
    /* A port is free as soon as its id is gone, so REUSEADDR has nothing to do. */
    if (name == RDMA_OPTION_ID_TOS)
        id->traffic_class = *(uint8_t *)value;
    else if (name == RDMA_OPTION_ID_ACK_TIMEOUT)
        id->ack_timeout = *(uint8_t *)value & 31;
    else if (name == RDMA_OPTION_ID_AFONLY)
        id->is_ipv6_only = *(int *)value;
    return 0;
}

/* ---- Addresses and routes ---- */

EXPORTED int rdma_bind_addr(struct rdma_cm_id *cm, struct sockaddr *address)
{
    struct id *id = id_of(cm);
    if (!address_bytes(address) || id->stage != NEW)
        return fail(EINVAL);
    struct host_packet packet = {
        .status = id->is_ipv6_only, .local = address_packed(address), .terms = id->ours};
    if (id_ask(id, REQUEST_BIND, &packet))
        return -1;
    id->stage = BOUND;
    address_unpack(&packet.local, &cm->route.addr.src_storage);
    /* As in the kernel. libfabric takes that as its cue to choose an address that peers can reach.
     */
    return address_is_any(address) || address_is_loopback(address) ? 0 : id_use_device(id);
}

static bool source_by_relay(struct id *id, const struct sockaddr *destination,
                            struct sockaddr_storage *local)
{
    struct host_packet packet = {.remote = address_packed(destination)};
    if (id_ask(id, REQUEST_SOURCE, &packet))
        return false;
    address_unpack(&packet.local, local);
    return true;
}

/* It only looks for a route. Who is at the address shows when the id connects. */
EXPORTED int rdma_resolve_addr(struct rdma_cm_id *cm, struct sockaddr *source,
                               struct sockaddr *destination, int timeout_ms)
{
    (void)timeout_ms;
    struct id *id = id_of(cm);
    struct rdma_addr *addresses = &cm->route.addr;
    struct sockaddr_storage local;
    if (!address_bytes(destination) || id->stage > BOUND)
        return fail(EINVAL);
    if (id->stage == NEW && address_bytes(source) && rdma_bind_addr(cm, source))
        return -1;
    if (id->stage == BOUND && addresses->src_addr.sa_family != destination->sa_family)
        return fail(EINVAL);
    int error = address_towards(destination, &local);
    if (error == ENETUNREACH && source_by_relay(id, destination, &local))
        error = 0;
    if (error)
        return events_add(id, RDMA_CM_EVENT_ADDR_ERROR, -error) ? -1 : events_await(id);
    if (id->stage == NEW && rdma_bind_addr(cm, (struct sockaddr *)&local))
        return -1;
    struct host_address from = address_packed((struct sockaddr *)&local), to = from;
    if (address_is_any(&addresses->src_addr)) {
        from.port = address_packed(&addresses->src_addr).port;
        address_unpack(&from, &addresses->src_storage);
    }
    if (!address_is_any(destination))
        to = address_packed(destination);
    to.port = address_packed(destination).port;
    address_unpack(&to, &addresses->dst_storage);
    id->stage = HAS_ADDRESS;
    return id_use_device(id) || events_add(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0) ? -1
                                                                               : events_await(id);
}

EXPORTED int rdma_resolve_route(struct rdma_cm_id *cm, int timeout_ms)
{
    (void)timeout_ms;
    struct id *id = id_of(cm);
    if (id->stage != HAS_ADDRESS)
        return fail(EINVAL);
    id->stage = HAS_ROUTE;
    id_fill_path(id);
    return events_add(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0) ? -1 : events_await(id);
}

EXPORTED __be16 rdma_get_src_port(struct rdma_cm_id *cm)
{
    return htobe16(address_packed(&cm->route.addr.src_addr).port);
}

EXPORTED __be16 rdma_get_dst_port(struct rdma_cm_id *cm)
{
    return htobe16(address_packed(&cm->route.addr.dst_addr).port);
}
