/* What programs for GPUs ask of libibverbs. It prints "done" if the named check holds. */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s: %m\n", #holds), exit(1)))

enum {
    RIGHTS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    NBYTES = 1 << 20,
    OFFSET = 4096 + 24,
    IOVA = 0x70000000 + OFFSET,
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static unsigned char ours[2][NBYTES];

/* The queue pair leads to itself. */
static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && *devices && (context = ibv_open_device(*devices)));
    CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 4, NULL, NULL, 0)));
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {2, 2, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK((qp = ibv_create_qp(pd, &init)));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT,
                               .port_num = 1,
                               .qp_access_flags = RIGHTS,
                               .path_mtu = IBV_MTU_1024,
                               .dest_qp_num = qp->qp_num,
                               .max_dest_rd_atomic = 1,
                               .max_rd_atomic = 1,
                               .timeout = 14,
                               .ah_attr = {.is_global = 1, .port_num = 1}};
    CHECK(!ibv_query_gid(context, 1, 0, &attr.ah_attr.grh.dgid));
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                             IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void move(enum ibv_wr_opcode opcode, void *own, uint32_t nbytes, uint64_t at, uint32_t rkey)
{
    struct ibv_mr *mr = ibv_reg_mr(pd, own, nbytes, RIGHTS);
    CHECK(mr);
    struct ibv_sge sge = {(uintptr_t)own, nbytes, mr->lkey};
    struct ibv_send_wr *refused, request = {.sg_list = &sge,
                                            .num_sge = 1,
                                            .opcode = opcode,
                                            .send_flags = IBV_SEND_SIGNALED,
                                            .wr.rdma = {at, rkey}};
    struct ibv_wc completion;
    CHECK(!ibv_post_send(qp, &request, &refused));
    while (!ibv_poll_cq(cq, 1, &completion)) {
    }
    CHECK(completion.status == IBV_WC_SUCCESS && !ibv_dereg_mr(mr));
}

/* The kernel's clock page is mapped as a GPU's buffers are. Its end holds no clock. */
static void check_mapping(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    while (fgets(line, sizeof line, maps) && !strstr(line, "[vvar]")) {
    }
    unsigned char *place = (unsigned char *)strtoul(line, NULL, 16) + 3000;
    CHECK(!ibv_reg_mr(pd, place, 1000, RIGHTS) && errno == EFAULT);
    struct ibv_mr *mr = ibv_reg_mr(pd, place, 1000, IBV_ACCESS_REMOTE_READ);
    CHECK(mr);
    memset(ours[0], 0x5a, 1000);
    move(IBV_WR_RDMA_READ, ours[0], 1000, (uintptr_t)place, mr->rkey);
    CHECK(!memcmp(ours[0], place, 1000));
}

static void check_dmabuf(int fd)
{
    CHECK(!ibv_reg_dmabuf_mr(pd, NBYTES + 1, NBYTES, 0, fd, RIGHTS) && errno == EINVAL);
    struct ibv_mr *mr = ibv_reg_dmabuf_mr(pd, OFFSET, NBYTES, IOVA, fd, RIGHTS);
    unsigned char *exported = mmap(NULL, 2 * NBYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mr && exported != MAP_FAILED && !close(fd));
    for (uint32_t nbytes = 1; nbytes <= NBYTES; nbytes = 7 * nbytes + 2) {
        for (uint32_t at = 0; at < nbytes; at++)
            ours[0][at] = (unsigned char)rand();
        move(IBV_WR_RDMA_WRITE, ours[0], nbytes, IOVA, mr->rkey);
        CHECK(!memcmp(exported + OFFSET, ours[0], nbytes));
        CHECK(!exported[OFFSET - 1] && !exported[OFFSET + nbytes]);
        move(IBV_WR_RDMA_READ, ours[1], nbytes, IOVA, mr->rkey);
        CHECK(!memcmp(ours[1], ours[0], nbytes));
    }
    CHECK(!ibv_dereg_mr(mr));
}

static int file_in_memory(void)
{
    int fd = memfd_create("buffer", 0);
    CHECK(!ftruncate(fd, 2 * NBYTES));
    return fd;
}

/* With DRM's ioctls MODE_CREATE_DUMB and PRIME_HANDLE_TO_FD, whose header is not installed. */
static int dmabuf_of(const char *card)
{
    struct {
        uint32_t height, width, bits, flags, handle, pitch;
        uint64_t size;
    } dumb = {.height = 512, .width = 1024, .bits = 32};
    int fd = open(card, O_RDWR);
    CHECK(fd >= 0 && !ioctl(fd, _IOWR('d', 0xb2, dumb), &dumb));
    int32_t prime[3] = {(int32_t)dumb.handle, O_RDWR, -1};
    CHECK(!ioctl(fd, _IOWR('d', 0x2d, prime), prime));
    return prime[2];
}

/* As a daemon whose start script ends, and which writes its title over its environment. */
static void retitle(void)
{
    if (fork())
        exit(0);
    for (char **entry = environ; *entry; entry++) {
        char *old = *entry;
        *entry = strdup(old);
        memset(old, 0, strlen(old));
    }
    sleep(1);
}

int main(int count, char **words)
{
    CHECK(count > 1);
    if (!strcmp(words[1], "retitled"))
        retitle();
    open_device();
    if (!strcmp(words[1], "mapping"))
        check_mapping();
    if (!strcmp(words[1], "dmabuf"))
        check_dmabuf(count > 2 ? dmabuf_of(words[2]) : file_in_memory());
    if (!strcmp(words[1], "ports")) {
        struct ibv_device_attr_ex attr;
        CHECK(!ibv_query_device_ex(context, NULL, &attr) && attr.phys_port_cnt_ex == 1);
    }
    CHECK(puts("done") >= 0 && !fflush(stdout));
    if (!strcmp(words[1], "wait"))
        getchar();
}
