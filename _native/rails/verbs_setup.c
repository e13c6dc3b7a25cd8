/* Opening and closing a verbs rail. Each has a protection domain of its own, so a key that one peer
 * learns is of no use to another. */
#include <errno.h>

#include "verbs.h"

#ifdef HAS_VERBS_HEADERS
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* 67 ms, six times. Soft-RoCE takes a count of 7 to mean for ever, which only waiting for a
 * receive may. */
enum { ACK_TIMEOUT = 14, RETRIES = 6, FOR_EVER = 7, RECEIVER_PAUSE = 8, HOP_LIMIT = 64 };
_Static_assert(sizeof(struct verbs_pool) == TBR_VERBS_POOL_BYTES, "what error messages quote");

struct verbs_library library;
static bool loaded;

static void load_once(void)
{
    void *handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
#define AND_FIND(name) &&(*(void **)&library.name = dlsym(handle, #name))
    loaded = handle VERBS_FUNCTIONS(AND_FIND);
}

int tbr_verbs_support(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return loaded ? 0 : ELIBACC;
}

static struct ibv_context *open_device(const char *name)
{
    struct ibv_device **devices = library.ibv_get_device_list(NULL), **device = devices;
    while (device && *device && strcmp(library.ibv_get_device_name(*device), name))
        device++;
    errno = ENODEV;
    struct ibv_context *context = device && *device ? library.ibv_open_device(*device) : NULL;
    int error = errno;
    if (devices)
        library.ibv_free_device_list(devices);
    errno = error;
    return context;
}

/* These return an errno. */

static int ask_device(struct verbs_rail *verbs)
{
    struct ibv_device_attr device;
    struct ibv_port_attr port = {0};
    union ibv_gid gid;
    if (library.ibv_query_device(verbs->context, &device) ||
        library.ibv_query_port(verbs->context, verbs->port, (void *)&port) ||
        library.ibv_query_gid(verbs->context, verbs->port, verbs->gid_index, &gid))
        return EINVAL;
    if (port.state != IBV_PORT_ACTIVE)
        return ENETDOWN;
    if (device.max_qp_wr < (int)(VERBS_SLOTS + VERBS_READS) ||
        device.max_cqe < (int)VERBS_REQUESTS || device.max_qp_rd_atom < 1 ||
        port.max_msg_sz < TBR_MAX_STRIPE)
        return ENOTSUP;
    uint64_t largest = device.max_mr_size ? device.max_mr_size : UINT64_MAX;
    verbs->window_bytes = smaller(verbs->window_bytes, largest - smaller(largest, TBR_MAX_STRIPE));
    verbs->local.reads = (uint8_t)smaller((uint64_t)device.max_qp_rd_atom, VERBS_READS);
    verbs->most_reads = (uint8_t)clamp((uint64_t)device.max_qp_init_rd_atom, 1, VERBS_READS);
    verbs->local.lid = port.lid;
    verbs->local.mtu = (uint8_t)port.active_mtu;
    verbs->local.first_packet = (uint32_t)os_random() & 0xffffff;
    memcpy(verbs->local.gid, gid.raw, sizeof gid.raw);
    return 0;
}

static int make_queues(struct verbs_rail *verbs)
{
    void *pool =
        mmap(NULL, sizeof *verbs->pool, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pool == MAP_FAILED)
        return errno;
    verbs->pool = pool;
    if (!(verbs->domain = library.ibv_alloc_pd(verbs->context)) ||
        !(verbs->pool_mr = library.ibv_reg_mr(verbs->domain, pool, sizeof *verbs->pool,
                                              IBV_ACCESS_LOCAL_WRITE)) ||
        !(verbs->channel = library.ibv_create_comp_channel(verbs->context)) ||
        fcntl(verbs->channel->fd, F_SETFL, O_NONBLOCK) ||
        !(verbs->queue =
              library.ibv_create_cq(verbs->context, VERBS_REQUESTS, NULL, verbs->channel, 0)))
        return errno ? errno : EIO;
    struct ibv_qp_init_attr wanted = {
        .send_cq = verbs->queue,
        .recv_cq = verbs->queue,
        .cap = {.max_send_wr = VERBS_SLOTS + VERBS_READS,
                .max_recv_wr = VERBS_SLOTS,
                .max_send_sge = 1,
                .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    if (!(verbs->pair = library.ibv_create_qp(verbs->domain, &wanted)))
        return errno ? errno : EIO;
    verbs->rail.fd = verbs->channel->fd;
    verbs->local.queue_pair = verbs->pair->qp_num;
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT,
                               .port_num = verbs->port,
                               .qp_access_flags = IBV_ACCESS_REMOTE_READ};
    int error = library.ibv_modify_qp(
        verbs->pair, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    for (uint32_t slot = 0; !error && slot < VERBS_SLOTS; slot++)
        verbs_post_receive(verbs, slot);
    return error ? error : verbs->error;
}

tbr_rail *tbr_verbs_rail(const char *device, uint8_t port, uint8_t gid_index, uint64_t window_bytes,
                         struct tbr_verbs_address *local)
{
    struct verbs_rail *verbs = (errno = tbr_verbs_support()) ? NULL : calloc(1, sizeof *verbs);
    if (!verbs)
        return NULL;
    verbs->rail.kind = &verbs_kind;
    verbs->port = port;
    verbs->gid_index = gid_index;
    verbs->window_bytes = window_bytes;
    pthread_mutex_init(&verbs->lock, NULL);
    pthread_cond_init(&verbs->changed, NULL);
    int error = (verbs->context = open_device(device)) ? ask_device(verbs) : errno ? errno : EIO;
    if (!error && !(error = make_queues(verbs))) {
        *local = verbs->local;
        return &verbs->rail;
    }
    verbs_close(&verbs->rail);
    errno = error;
    return NULL;
}

int tbr_verbs_connect(tbr_rail *rail, const struct tbr_verbs_address *remote, bool peer_is_ready)
{
    struct verbs_rail *verbs = (struct verbs_rail *)(void *)rail;
    struct ibv_qp_attr path = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = (enum ibv_mtu)clamp(remote->mtu, IBV_MTU_256, verbs->local.mtu),
        .dest_qp_num = remote->queue_pair,
        .rq_psn = remote->first_packet,
        .max_dest_rd_atomic = verbs->local.reads,
        .min_rnr_timer = RECEIVER_PAUSE,
        .ah_attr = {.dlid = remote->lid,
                    .port_num = verbs->port,
                    .is_global = !remote->lid,
                    .grh = {.sgid_index = verbs->gid_index, .hop_limit = HOP_LIMIT}},
    };
    memcpy(path.ah_attr.grh.dgid.raw, remote->gid, sizeof remote->gid);
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS,
                                  .timeout = ACK_TIMEOUT,
                                  .retry_cnt = RETRIES,
                                  .rnr_retry = FOR_EVER,
                                  .sq_psn = verbs->local.first_packet,
                                  .max_rd_atomic =
                                      (uint8_t)clamp(remote->reads, 1, verbs->most_reads)};
    verbs->may_send = peer_is_ready;
    int error =
        library.ibv_modify_qp(verbs->pair, &path,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    return error ? error
                 : library.ibv_modify_qp(verbs->pair, &sending,
                                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                             IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                             IBV_QP_MAX_QP_RD_ATOMIC);
}

/* The queue pair goes first: after that, the card touches no memory. */
void verbs_close(tbr_rail *rail)
{
    struct verbs_rail *verbs = (struct verbs_rail *)(void *)rail;
    if (verbs->pair) {
        verbs_let_goodbye_leave(verbs);
        library.ibv_destroy_qp(verbs->pair);
    }
    for (unsigned at = 0; at < VERBS_REGISTRATIONS; at++)
        if (verbs->registrations[at].mr)
            library.ibv_dereg_mr(verbs->registrations[at].mr);
    if (verbs->queue)
        library.ibv_destroy_cq(verbs->queue);
    if (verbs->channel)
        library.ibv_destroy_comp_channel(verbs->channel);
    if (verbs->pool_mr)
        library.ibv_dereg_mr(verbs->pool_mr);
    if (verbs->domain)
        library.ibv_dealloc_pd(verbs->domain);
    if (verbs->context)
        library.ibv_close_device(verbs->context);
    if (verbs->pool)
        munmap(verbs->pool, sizeof *verbs->pool);
    pthread_cond_destroy(&verbs->changed);
    pthread_mutex_destroy(&verbs->lock);
    free(verbs);
}

#else

int tbr_verbs_support(void)
{
    return ENOSYS;
}

tbr_rail *tbr_verbs_rail(const char *device, uint8_t port, uint8_t gid_index, uint64_t window_bytes,
                         struct tbr_verbs_address *local)
{
    (void)device, (void)port, (void)gid_index, (void)window_bytes, (void)local;
    errno = ENOSYS;
    return NULL;
}

int tbr_verbs_connect(tbr_rail *rail, const struct tbr_verbs_address *remote, bool peer_is_ready)
{
    (void)rail, (void)remote, (void)peer_is_ready;
    return ENOSYS;
}

#endif
