/* Two devices in one process, for the sanitizers. Each side's caller posts chains to its queue
 * pair, sends datagrams, remaps a region, and checks all that completes, while rails are pulled and
 * queue pairs are ended with work in flight. Usage: pairs FIRST_SEED COUNT */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "aiotbrdma_verbs.h"
#include "check.h"
#include "connect.h"
#include "core/crc32c.h"

_Thread_local uint64_t seed, random_state;

enum { LARGEST = 200000, ROUNDS = 40, RAILS = 3, DEPTH = 8, EVERYTHING = 15 };
/* What a side's memory holds, each LARGEST bytes long. Each round has its own target, since a
 * repeated read may still be answered, harmlessly, while the next round writes. */
enum { SOURCE, ECHO, INBOX, LAST_SOURCE, LAST_ECHO, TARGET, AREAS = TARGET + ROUNDS + 1 };

struct side {
    tbr_engine *engine;
    tbr_connection *connection;
    tbr_device *device;
    tbr_pd *pd;
    tbr_cq *sends, *receives, *datagrams;
    tbr_srq *srq; /* for some seeds */
    tbr_qp *qp, *ud;
    tbr_ah *ah;
    uint8_t letters[ROUNDS][TBR_GRH_BYTES + TBR_MAX_INLINE];
    uint32_t letters_key, letters_received;
    struct side *peer;
    uint8_t *memory, *part, gid[TBR_GID_BYTES];
    uint32_t key, parts_key;
    uint64_t seed, counter, received;
    uint32_t counter_key;
    atomic_bool is_done;
};

static uint64_t area(unsigned which)
{
    return (uint64_t)which * LARGEST;
}

static void post_receive(struct side *side)
{
    uint32_t first = (uint32_t)below(LARGEST);
    struct tbr_sge list[] = {{area(INBOX), first, side->key},
                             {area(INBOX) + first, LARGEST - first, side->key}};
    struct tbr_wr wr = {.sg_list = list, .num_sge = 2};
    CHECK(side->srq ? !tbr_srq_post_recv(side->srq, &wr, 1, &(unsigned){0})
                    : !tbr_qp_post_recv(side->qp, &wr, 1, &(unsigned){0}));
}

static void send_datagram(struct side *side)
{
    uint8_t letter[TBR_MAX_INLINE];
    struct tbr_sge sge = {(uintptr_t)letter, (uint32_t)below(sizeof letter), 0};
    fill_randomly(letter, sge.length);
    struct tbr_datagram_wr request = {{0, &sge, 1, TBR_WR_SEND_WITH_IMM, TBR_SEND_INLINE,
                                       .imm_data = crc32c(0, letter, sge.length)},
                                      side->ah,
                                      tbr_qp_number(side->peer->ud),
                                      0};
    CHECK(!tbr_qp_post_datagrams(side->ud, &request, 1, &(unsigned){0}));
}

static void take_datagram(struct side *side)
{
    struct tbr_wc wc;
    if (tbr_cq_poll(side->datagrams, 1, &wc) != 1)
        return;
    const uint8_t *letter = side->letters[side->letters_received++];
    CHECK(!wc.status && !memcmp(letter + 8, side->peer->gid, TBR_GID_BYTES));
    CHECK(crc32c(0, letter + TBR_GRH_BYTES, wc.byte_len - TBR_GRH_BYTES) == wc.imm_data);
}

static void serve(struct side *side)
{
    struct tbr_wc wc;
    take_datagram(side);
    if (tbr_cq_poll(side->receives, 1, &wc) != 1 || (wc.status && side->is_done))
        return;
    CHECK(!wc.status);
    if (side->received++ < ROUNDS && wc.opcode == TBR_WC_RECV)
        CHECK(crc32c(0, side->memory + area(INBOX), wc.byte_len) == wc.imm_data);
    if (side->received < ROUNDS)
        post_receive(side);
}

static void remap(struct side *side)
{
    uint8_t *fresh = malloc(LARGEST);
    uint64_t seam = below(LARGEST);
    CHECK(!tbr_mr_map(side->pd, side->parts_key, 0, seam, fresh + LARGEST - seam));
    CHECK(!tbr_mr_map(side->pd, side->parts_key, seam, LARGEST - seam, fresh));
    free(side->part);
    side->part = fresh;
}

/* Writes, reads it back, adds, writes to the changing region, and sends or notifies. */
static uint32_t post_chain(struct side *side, unsigned round)
{
    const struct side *peer = side->peer;
    uint32_t nbytes = (uint32_t)below(one_in(2) ? LARGEST - 8 : 20000),
             first = (uint32_t)below(nbytes);
    fill_randomly(side->memory, nbytes);
    struct tbr_sge source[] = {{0, first, side->key}, {first, nbytes - first, side->key}};
    struct tbr_sge echo = {area(ECHO) + 8, nbytes, side->key}, old = {area(ECHO), 8, side->key};
    struct tbr_wr chain[] = {
        {0, source, 2, TBR_WR_RDMA_WRITE, .rkey = peer->key, .remote_addr = area(TARGET + round)},
        {0, &echo, 1, TBR_WR_RDMA_READ, .rkey = peer->key, .remote_addr = area(TARGET + round)},
        {0, &old, 1, TBR_WR_ATOMIC_FETCH_AND_ADD, .rkey = peer->counter_key, .compare_add = 1},
        {0, source, 2, TBR_WR_RDMA_WRITE, .rkey = peer->parts_key},
        {0, source, 2, one_in(3) ? TBR_WR_RDMA_WRITE_WITH_IMM : TBR_WR_SEND_WITH_IMM,
         TBR_SEND_SIGNALED, crc32c(0, side->memory, nbytes), .rkey = peer->parts_key},
    };
    CHECK(!tbr_qp_post_send(side->qp, chain, 5, &(unsigned){0}));
    return nbytes;
}

static void *call(void *argument)
{
    struct side *side = argument;
    random_state = scramble(seed = side->seed) + side->gid[0];
    post_receive(side);
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint32_t nbytes = post_chain(side, (unsigned)round);
        send_datagram(side);
        if (one_in(ROUNDS))
            tbr_rail_detach(side->connection, 1 + (int)below(RAILS - 1), one_in(2));
        struct tbr_wc wc;
        while (!tbr_cq_poll(side->sends, 1, &wc)) {
            serve(side);
            if (one_in(20))
                remap(side);
            if (one_in(20))
                usleep(200);
        }
        CHECK(!wc.status && !memcmp(side->memory + area(ECHO), &round, sizeof round));
        CHECK(!memcmp(side->memory, side->memory + area(ECHO) + 8, nbytes));
    }
    while (side->received < ROUNDS || side->letters_received < ROUNDS)
        serve(side);
    for (side->is_done = true; !side->peer->is_done;)
        sched_yield();
    /* Whatever ends first, nothing may touch the memory afterwards. */
    post_receive(side);
    struct tbr_sge echo = {area(LAST_ECHO), LARGEST, side->key};
    struct tbr_wr read = {
        0, &echo, 1, TBR_WR_RDMA_READ, .rkey = side->peer->key, .remote_addr = area(LAST_SOURCE)};
    if (one_in(2))
        CHECK(!tbr_qp_post_send(side->qp, &read, 1, &(unsigned){0}));
    post_chain(side, ROUNDS);
    usleep((unsigned)below(500));
    if (one_in(3))
        tbr_mr_free(side->pd, side->key);
    else if (one_in(2))
        tbr_qp_free(side->qp);
    else
        tbr_device_detach(side->device, side->peer->gid);
    free(side->memory);
    return NULL;
}

static void open_datagrams(struct side *side)
{
    side->datagrams = tbr_cq_new(side->device, ROUNDS, NULL, 0);
    struct tbr_qp_init init = {side->datagrams, side->datagrams,
                               .cap = {ROUNDS, ROUNDS, 1, 1, TBR_MAX_INLINE},
                               .qp_type = TBR_QPT_UD};
    CHECK((side->ud = tbr_qp_new(side->pd, &init, NULL, 0)));
    CHECK((side->ah = address_handle(side->pd, side->peer->gid)));
    CHECK(!tbr_mr_new(side->pd, side->letters, sizeof side->letters, 0, EVERYTHING, false,
                      &side->letters_key));
    open_for_datagrams(side->ud, 0);
    for (size_t at = 0, nbytes = sizeof *side->letters; at < ROUNDS; at++) {
        struct tbr_sge sge = {at * nbytes, (uint32_t)nbytes, side->letters_key};
        CHECK(!tbr_qp_post_recv(side->ud, &(struct tbr_wr){.sg_list = &sge, .num_sge = 1}, 1,
                                &(unsigned){0}));
    }
}

static void open_side(struct side *side)
{
    CHECK((side->engine = tbr_engine_new(1 + (unsigned)below(4))));
    CHECK((side->connection = tbr_connection_new(tbr_queue_new(side->engine), 0, 60 * SECOND)));
    CHECK((side->device = tbr_device_new(side->engine)) && (side->pd = tbr_pd_new(side->device)));
    side->sends = tbr_cq_new(side->device, DEPTH, NULL, 0);
    side->receives = tbr_cq_new(side->device, DEPTH, NULL, 0);
    side->srq = one_in(2) ? tbr_srq_new(side->pd, DEPTH, 2, NULL, 0) : NULL;
    struct tbr_qp_init init = {
        side->sends, side->receives, side->srq, {DEPTH, DEPTH, 2, 2, 0}, .qp_type = TBR_QPT_RC};
    CHECK((side->qp = tbr_qp_new(side->pd, &init, NULL, 0)));
    open_datagrams(side);
    side->memory = calloc(AREAS, LARGEST);
    CHECK(!tbr_mr_new(side->pd, side->memory, area(AREAS), 0, EVERYTHING, false, &side->key));
    CHECK(!tbr_mr_new(side->pd, &side->counter, 8, 0, EVERYTHING, false, &side->counter_key));
    CHECK(!tbr_mr_new(side->pd, NULL, LARGEST, 0, EVERYTHING, true, &side->parts_key));
    remap(side);
}

static void run(void)
{
    struct side sides[2] = {{.seed = seed, .peer = sides + 1, .gid = {1}},
                            {.seed = seed, .peer = sides, .gid = {2}}};
    pthread_t callers[2];
    random_state = scramble(seed);
    open_side(&sides[0]);
    open_side(&sides[1]);
    for (int rail = 0, sockets[2]; rail < RAILS; rail++) {
        CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
        for (int at = 0; at < 2; at++) {
            /* Then a rail takes part of a stripe, and the rest waits in its source. */
            if (seed % 2)
                setsockopt(sockets[at], SOL_SOCKET, SO_SNDBUF, &(int){8192}, sizeof(int));
            CHECK(tbr_rail_attach(sides[at].connection, tbr_tcp_rail(sockets[at]),
                                  &(struct tbr_rail_options){.checksum = true}) >= 0);
            close(sockets[at]);
        }
    }
    for (struct side *side = sides; side < sides + 2; side++) {
        connect_queue_pair(side->qp, side->peer->gid, tbr_qp_number(side->peer->qp));
        CHECK(!tbr_device_attach(side->device, side->gid, side->peer->gid, side->connection,
                                 side->connection));
    }
    for (int at = 0; at < 2; at++)
        CHECK(!pthread_create(&callers[at], NULL, call, &sides[at]));
    for (int at = 0; at < 2; at++)
        pthread_join(callers[at], NULL);
    for (struct side *side = sides; side < sides + 2; side++) {
        tbr_device_free(side->device);
        tbr_engine_free(side->engine);
        free(side->part);
    }
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
