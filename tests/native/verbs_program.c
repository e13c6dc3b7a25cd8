/* A program for any libibverbs, which tests run on ours. Usage: verbs_program CHECK
 *
 * The checks "write" and "watch" belong together, and talk on standard input, a socket. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

_Thread_local uint64_t seed, random_state;

enum { MEMORY_BYTES = 1 << 20, ROUNDS = 60, ALL_ACCESS = 15 };

struct address {
    union ibv_gid gid;
    uint64_t memory;
    uint32_t qp_num, rkey;
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static struct address peer;
static _Alignas(8) uint8_t memory[MEMORY_BYTES];

static struct ibv_qp *new_pair(void)
{
    struct ibv_qp *qp;
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    CHECK((qp = ibv_create_qp(pd, &init)));
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS};
    CHECK(!ibv_modify_qp(qp, &attr,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    return qp;
}

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices[0] && !devices[1] && (context = ibv_open_device(devices[0])));
    ibv_free_device_list(devices);
    CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
    CHECK((mr = ibv_reg_mr(pd, memory, sizeof memory, ALL_ACCESS)));
    qp = new_pair();
}

static int connect_to(struct ibv_qp *qp, struct address peer)
{
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR,
                               .path_mtu = IBV_MTU_4096,
                               .dest_qp_num = peer.qp_num,
                               .timeout = 22,
                               .rnr_retry = 7,
                               .ah_attr = {.is_global = 1, .port_num = 1, .grh.dgid = peer.gid}};
    int error = ibv_modify_qp(qp, &attr,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                  IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attr.qp_state = IBV_QPS_RTS;
    return error ? error
                 : ibv_modify_qp(qp, &attr,
                                 IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                     IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

static void meet(int socket, int gid_index)
{
    struct address own = {.memory = (uintptr_t)memory, .qp_num = qp->qp_num, .rkey = mr->rkey};
    CHECK(!ibv_query_gid(context, 1, gid_index, &own.gid));
    CHECK(write(socket, &own, sizeof own) > 0 && read(socket, &peer, sizeof peer) > 0);
    CHECK(!connect_to(qp, peer));
}

/* The parent opens its device first. Returns the child's id, or in the child 0. */
static pid_t split(void)
{
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    open_device();
    pid_t child = fork();
    if (!child) {
        CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){0}) < 0 && ibv_destroy_qp(qp) == EIO);
        open_device();
    }
    meet(ends[!child], !child);
    return child;
}

static void post(enum ibv_wr_opcode opcode, size_t offset, size_t nbytes)
{
    struct ibv_sge sge = {(uintptr_t)memory + offset, (uint32_t)nbytes, mr->lkey};
    struct ibv_send_wr wr = {.sg_list = &sge,
                             .num_sge = 1,
                             .opcode = opcode,
                             .send_flags = IBV_SEND_SIGNALED,
                             .wr.rdma = {peer.memory + offset, peer.rkey}},
                       *bad;
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

static enum ibv_wc_status next_status(void)
{
    struct ibv_wc completion;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &completion))) {
    }
    CHECK(count == 1);
    return completion.status;
}

static void receive(void)
{
    struct ibv_recv_wr *bad;
    CHECK(!ibv_post_recv(qp, &(struct ibv_recv_wr){0}, &bad));
}

static void join(pid_t child)
{
    int status;
    CHECK(waitpid(child, &status, 0) == child && !status);
}

/* The child never calls the library while it watches, and it exits without closing anything. */
static void watch_last_bytes(void)
{
    pid_t child = split();
    for (uint8_t round = 1; round <= ROUNDS; round++) {
        size_t nbytes = 2 + below(one_in(2) ? MEMORY_BYTES - 2 : 40000);
        bool has_flag = one_in(2);
        if (child) {
            memset(memory, round, nbytes);
            receive();
            post(IBV_WR_RDMA_WRITE, 0, nbytes - has_flag);
            if (has_flag)
                post(IBV_WR_RDMA_WRITE, nbytes - 1, 1);
            CHECK(!next_status() && !next_status() && (!has_flag || !next_status()));
            continue;
        }
        while (__atomic_load_n(&memory[nbytes - 1], __ATOMIC_ACQUIRE) != round)
            sched_yield();
        for (size_t at = nbytes; at--;)
            CHECK(memory[at] == round);
        post(IBV_WR_SEND, 0, 0);
        CHECK(!next_status());
    }
    if (child) {
        post(IBV_WR_SEND, 0, 0);
        CHECK(!next_status());
        join(child);
    } else {
        receive();
        CHECK(!next_status());
    }
}

/* Each word holds its round twice, so a torn or damaged one shows. */
enum { WORD_ROUNDS = 300 };
#define TWICE UINT64_C(0x100000001)

static size_t words_in(uint64_t round)
{
    return MEMORY_BYTES / 8 >> (round - 1) * 15 / WORD_ROUNDS;
}

static void write_words(void)
{
    open_device();
    meet(0, 0);
    for (uint64_t round = 1; round <= WORD_ROUNDS; round++) {
        for (size_t at = 0; at < words_in(round); at++)
            memcpy(memory + 8 * at, &(uint64_t){round * TWICE}, 8);
        post(IBV_WR_RDMA_WRITE, 0, 8 * words_in(round));
        CHECK(!next_status());
    }
}

static uint64_t round_at(size_t at)
{
    uint64_t word = __atomic_load_n((uint64_t *)(void *)memory + at, __ATOMIC_ACQUIRE);
    CHECK(word % TWICE == 0 && word / TWICE <= WORD_ROUNDS);
    return word / TWICE;
}

/* It reads backwards, so an earlier word must be at least as new. */
static void watch_words(void)
{
    open_device();
    meet(0, 0);
    for (uint64_t newest = 0; newest < WORD_ROUNDS;) {
        size_t at = words_in(newest + 1);
        for (newest = 0; at;) {
            uint64_t round = round_at(at -= 1 + below(at < 16 ? at : 16));
            CHECK(round >= newest);
            newest = round;
        }
    }
    CHECK(!read(0, &peer, 1));
}

static atomic_bool has_given_up;

static void *search_for_nobody(void *pair)
{
    CHECK(connect_to(pair, peer) == ETIMEDOUT);
    has_given_up = true;
    return NULL;
}

static void connect_beside_a_search(void)
{
    pthread_t thread;
    open_device();
    struct address self = {.qp_num = qp->qp_num};
    CHECK(!ibv_query_gid(context, 1, 0, &self.gid));
    peer = self;
    peer.gid.raw[15] ^= 1;
    CHECK(!pthread_create(&thread, NULL, search_for_nobody, new_pair()));
    usleep(200000);
    CHECK(!connect_to(qp, self) && !has_given_up);
    pthread_join(thread, NULL);
}

/* These need no device, so the system's library can be asked too. */
static void print_helpers(void)
{
    for (int at = -1; at < 21; at++) {
        printf("%d: %d %d %d %d, ", at, ibv_rate_to_mbps(at), ibv_rate_to_mult(at),
               mbps_to_ibv_rate(ibv_rate_to_mbps(at)), mult_to_ibv_rate(at));
        printf("%s, %s, %s, %s\n", ibv_wc_status_str(at), ibv_port_state_str(at),
               ibv_node_type_str(at), ibv_event_type_str(at));
    }
}

static void lose_peer(void)
{
    pid_t child = split();
    receive();
    post(IBV_WR_SEND, 0, 0);
    CHECK(!next_status() && !next_status());
    while (!child)
        pause();
    receive();
    CHECK(!kill(child, SIGKILL) && next_status() == IBV_WC_WR_FLUSH_ERR);
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(context, &event) && event.event_type == IBV_EVENT_QP_FATAL &&
          event.element.qp == qp);
}

#define UNSUPPORTED(failed) CHECK((errno = 0, failed) && errno == EOPNOTSUPP)

static void ask_for_too_much(void)
{
    open_device();
    struct ibv_qp_init_attr raw = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET};
    UNSUPPORTED(!ibv_create_qp(pd, &raw));
    UNSUPPORTED(!ibv_alloc_mw(pd, IBV_MW_TYPE_1));
    UNSUPPORTED(!ibv_alloc_dm(context, &(struct ibv_alloc_dm_attr){0}));
    UNSUPPORTED(!ibv_alloc_null_mr(pd));
    UNSUPPORTED(!ibv_create_cq_ex(context, &(struct ibv_cq_init_attr_ex){.cqe = 1}));
    UNSUPPORTED(!ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){0}));
    UNSUPPORTED(!ibv_create_flow(qp, &(struct ibv_flow_attr){0}));
    UNSUPPORTED(!ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){0}));
    UNSUPPORTED(!ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0));
    UNSUPPORTED(!ibv_reg_mr(pd, memory, 8, IBV_ACCESS_ON_DEMAND));
    UNSUPPORTED(!ibv_qp_to_qp_ex(qp));
    UNSUPPORTED(ibv_rereg_mr(mr, 0, pd, NULL, 0, 0) == IBV_REREG_MR_ERR_INPUT);
    UNSUPPORTED(ibv_attach_mcast(qp, &peer.gid, 0) == EOPNOTSUPP);
    UNSUPPORTED(ibv_query_ece(qp, &(struct ibv_ece){0}) == EOPNOTSUPP);
    UNSUPPORTED(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_SQD}, IBV_QP_STATE));

    void *read_only = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!ibv_reg_mr(pd, read_only, 8, ALL_ACCESS) && errno == EFAULT);
    CHECK(!ibv_reg_mr(pd, (void *)4096, 8, 0) && errno == EFAULT);
    CHECK(ibv_dealloc_pd(pd) == EBUSY && ibv_destroy_cq(cq) == EBUSY);
    CHECK(connect_to(qp, peer) == ETIMEDOUT && qp->state == IBV_QPS_INIT);
    CHECK(!ibv_destroy_qp(qp) && !ibv_dereg_mr(mr) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd));
    CHECK(!ibv_close_device(context));
}

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } checks[] = {
        {"order", watch_last_bytes},         {"write", write_words},     {"watch", watch_words},
        {"search", connect_beside_a_search}, {"helpers", print_helpers}, {"loss", lose_peer},
        {"unsupported", ask_for_too_much},
    };
    size_t at = 0;
    CHECK(count == 2);
    while (strcmp(arguments[1], checks[at].name))
        CHECK(++at < sizeof checks / sizeof *checks);
    checks[at].run();
    return 0;
}
