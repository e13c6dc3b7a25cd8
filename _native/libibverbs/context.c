/* The device, its contexts, and what programs ask about them. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "library.h"

#undef ibv_get_device_list

/* The vendor is an identifier that is locally administered, and so is no company's. */
enum { VENDOR = 0x02fd71, PART = 0x7471, ACK_DELAY = 15 };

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

/* Returns the length, less a final newline. */
EXPORTED int ibv_read_sysfs_file(const char *directory, const char *name, char *text, size_t room)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return -1;
    ssize_t length = read(fd, text, room);
    close(fd);
    length -= length > 0 && text[length - 1] == '\n';
    if (length < 0 || (size_t)length == room)
        return -1;
    text[length] = '\0';
    return (int)length;
}

/* One for each host. The GID is what tells its processes' devices apart. */
EXPORTED __be64 ibv_get_device_guid(struct ibv_device *device)
{
    char text[32] = "0200:fd71:0000:0001";
    uint64_t guid = 0;
    ibv_read_sysfs_file(device->ibdev_path, "node_guid", text, sizeof text);
    for (int part = 0; part < 4; part++)
        guid = guid << 16 | strtoul(text + 5 * part, NULL, 16);
    return htobe64(guid);
}

EXPORTED int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .fw_ver = AIOTBRDMA_VERSION,
        .node_guid = ibv_get_device_guid(context->device),
        .sys_image_guid = ibv_get_device_guid(context->device),
        .max_mr_size = UINT64_MAX / 2,
        .page_size_cap = 0xfffff000,
        .vendor_id = VENDOR,
        .vendor_part_id = PART,
        .hw_ver = 1,
        .max_qp = TBR_MAX_QP,
        .max_qp_wr = TBR_MAX_WR,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID |
                            IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_CURR_QP_STATE_MOD,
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
        .max_ah = INT32_MAX,
        .max_srq = INT32_MAX,
        .max_srq_wr = TBR_MAX_WR,
        .max_srq_sge = TBR_MAX_SGE,
        .max_pkeys = 1,
        .local_ca_ack_delay = ACK_DELAY,
        .phys_port_cnt = TBR_PORTS,
    };
    return 0;
}

static int query_device_ex(struct ibv_context *context,
                           const struct ibv_query_device_ex_input *input,
                           struct ibv_device_attr_ex *attr, size_t nbytes)
{
    if ((input && input->comp_mask) || nbytes < sizeof attr->orig_attr)
        return fail(EINVAL);
    struct ibv_device_attr_ex ours = {.phys_port_cnt_ex = TBR_PORTS};
    ibv_query_device(context, &ours.orig_attr);
    ours.device_cap_flags_ex = ours.orig_attr.device_cap_flags;
    memset(attr, 0, nbytes);
    memcpy(attr, &ours, nbytes < sizeof ours ? nbytes : sizeof ours);
    return 0;
}

EXPORTED struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct context *context = calloc(1, sizeof *context);
    if (!context || !(context->host = host_open()))
        return fail_new(context ? ENODEV : ENOMEM, context);
    if (!(context->alarms = tbr_events_new(context->host->device, count_async_event)))
        return fail_new(errno, context);
    /* The header's inline functions fail with EOPNOTSUPP wherever they find no operation. */
    context->extended = (struct verbs_context){
        .query_port = query_port,
        .query_device_ex = query_device_ex,
        .sz = sizeof context->extended,
        .context = {.device = device,
                    .ops = {.poll_cq = poll_cq,
                            .req_notify_cq = req_notify_cq,
                            .post_srq_recv = post_srq_recv,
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

/* Nothing is pinned, so fork does no harm to registered memory. */
EXPORTED int ibv_fork_init(void)
{
    return 0;
}

EXPORTED int ibv_dontfork_range(void *start, size_t nbytes)
{
    (void)start, (void)nbytes;
    return 0;
}

EXPORTED int ibv_dofork_range(void *start, size_t nbytes)
{
    return ibv_dontfork_range(start, nbytes);
}

EXPORTED enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

EXPORTED const char *ibv_get_sysfs_path(void)
{
    return "/sys";
}
