/* The device, its contexts, and what programs ask about them. */
#include "library.h"

#undef ibv_query_port
#undef ibv_get_device_list

/* The speed is a constant, since the rails are not known until there is a peer. */
enum {
    WIDTH_4X = 2,
    SPEED_10_GBPS = 4,
    PHYSICAL_LINK_UP = 5,
    DEFAULT_PKEY = 0xffff,
    SYSFS_ROCE_V2 = 1
};

/* Vendors' libraries look behind a device for their own marks. */
static struct {
    struct ibv_device ibv;
    char zeros[256];
} the_device = {.ibv = {.node_type = IBV_NODE_CA,
                        .transport_type = IBV_TRANSPORT_IB,
                        .name = "aiotbrdma0",
                        .dev_name = "aiotbrdma0",
                        .dev_path = "/sys/class/infiniband_verbs/aiotbrdma0",
                        .ibdev_path = "/sys/class/infiniband/aiotbrdma0"}};

EXPORTED struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(2, sizeof *list);
    if (list)
        list[0] = &the_device.ibv;
    if (count)
        *count = list != NULL;
    return list;
}

EXPORTED void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

EXPORTED const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

EXPORTED int ibv_get_device_index(struct ibv_device *device)
{
    (void)device;
    return -1;
}

/* Locally administered, and the same on every host. The GID is what tells devices apart. */
EXPORTED __be64 ibv_get_device_guid(struct ibv_device *device)
{
    (void)device;
    return htobe64(0x0200fd7100000001);
}

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .fw_ver = "1",
        .node_guid = ibv_get_device_guid(context->device),
        .sys_image_guid = ibv_get_device_guid(context->device),
        .max_mr_size = UINT64_MAX / 2,
        .page_size_cap = 0xfffff000,
        .max_qp = TBR_MAX_QP,
        .max_qp_wr = TBR_MAX_WR,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID,
        .max_sge = TBR_MAX_SGE,
        .max_sge_rd = TBR_MAX_SGE,
        .max_cq = INT32_MAX,
        .max_cqe = TBR_MAX_CQE,
        .max_mr = INT32_MAX,
        .max_pd = INT32_MAX,
        .max_qp_rd_atom = TBR_MAX_RD_ATOMIC,
        .max_res_rd_atom = TBR_MAX_RD_ATOMIC * TBR_MAX_QP,
        .max_qp_init_rd_atom = TBR_MAX_RD_ATOMIC,
        .atomic_cap = IBV_ATOMIC_GLOB,
        .max_pkeys = 1,
        .phys_port_cnt = TBR_PORTS,
    };
    return 0;
}

static int check_entry(uint32_t port, uint32_t index, uint32_t count)
{
    return port >= 1 && port <= TBR_PORTS && index < count ? 0 : fail(EINVAL);
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
                      size_t nbytes)
{
    (void)context;
    const struct ibv_port_attr ours = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = TBR_GIDS,
        .max_msg_sz = TBR_MAX_MESSAGE,
        .pkey_tbl_len = 1,
        .max_vl_num = 1,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_10_GBPS,
        .phys_state = PHYSICAL_LINK_UP,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        .flags = IBV_QPF_GRH_REQUIRED,
    };
    if (check_entry(port, 0, 1))
        return EINVAL;
    memset(attr, 0, nbytes);
    memcpy(attr, &ours, nbytes < sizeof ours ? nbytes : sizeof ours);
    return 0;
}

/* Its callers may know only the oldest form of the struct. */
EXPORTED int ibv_query_port(struct ibv_context *context, uint8_t port,
                            struct _compat_ibv_port_attr *attr)
{
    return query_port(context, port, (void *)attr, offsetof(struct ibv_port_attr, flags) + 1);
}

EXPORTED int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    if (check_entry(port, (uint32_t)index, TBR_GIDS))
        return -1;
    memcpy(gid->raw, context_of(context)->host->gid, sizeof gid->raw);
    return 0;
}

EXPORTED int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index,
                                int *type)
{
    (void)context;
    *type = SYSFS_ROCE_V2;
    return check_entry(port, index, TBR_GIDS) ? -1 : 0;
}

EXPORTED int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                               struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    if (flags || entry_size < sizeof *entry || check_entry(port, index, TBR_GIDS))
        return fail(EINVAL);
    *entry = (struct ibv_gid_entry){.gid_index = index, port, IBV_GID_TYPE_ROCE_V2};
    memcpy(entry->gid.raw, context_of(context)->host->gid, sizeof entry->gid.raw);
    return 0;
}

EXPORTED ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                                      size_t room, uint32_t flags, size_t entry_size)
{
    int error = room < TBR_GIDS ? EINVAL : 0;
    for (uint32_t index = 0; index < TBR_GIDS && !error; index++)
        error = _ibv_query_gid_ex(context, 1, index, (void *)((char *)entries + index * entry_size),
                                  flags, entry_size);
    return error ? -fail(error) : TBR_GIDS;
}

EXPORTED int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    (void)context;
    *pkey = DEFAULT_PKEY;
    return check_entry(port, (uint32_t)index, 1) ? -1 : 0;
}

EXPORTED int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
    (void)context;
    return check_entry(port, pkey != DEFAULT_PKEY, 1) ? -1 : 0;
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct context *context = calloc(1, sizeof *context);
    if (!context || !(context->host = host_open()))
        return fail_new(context ? ENODEV : ENOMEM, context);
    if (!(context->alarms = tbr_events_new(context->host->device)))
        return fail_new(errno, context);
    /* The header's inline functions fail with EOPNOTSUPP wherever they find no operation. */
    context->extended = (struct verbs_context){
        .query_port = query_port,
        .sz = sizeof context->extended,
        .context = {.device = device,
                    .ops = {.poll_cq = poll_cq,
                            .req_notify_cq = req_notify_cq,
                            .post_send = post_send,
                            .post_recv = post_recv},
                    .cmd_fd = -1,
                    .async_fd = tbr_events_fd(context->alarms),
                    .num_comp_vectors = 1,
                    .mutex = PTHREAD_MUTEX_INITIALIZER,
                    .abi_compat = __VERBS_ABI_IS_EXTENDED},
    };
    return &context->extended.context;
}

/* It is never freed: programs leave a thread waiting for its events, and leave objects open. */
EXPORTED int ibv_close_device(struct ibv_context *context)
{
    if (host_is_ours(context_of(context)->host))
        tbr_events_shut(context_of(context)->alarms);
    return 0;
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    struct tbr_event ours;
    if (check_owner(context) || fail(tbr_events_take(context_of(context)->alarms, &ours)))
        return -1;
    /* Every member of the union is a pointer. */
    *event = (struct ibv_async_event){.element.qp = (void *)(uintptr_t)ours.tag,
                                      .event_type = (enum ibv_event_type)ours.type};
    return 0;
}

EXPORTED void ibv_ack_async_event(struct ibv_async_event *event)
{
    (void)event;
}

/* Nothing is pinned, so fork does no harm to registered memory. */
EXPORTED int ibv_fork_init(void)
{
    return 0;
}

EXPORTED enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

EXPORTED const char *ibv_get_sysfs_path(void)
{
    return "/sys";
}
