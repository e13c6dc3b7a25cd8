/* Tunnels between two pumps, whose programs write, stall, half-close and hang up at random.
 * Channels are used again. Sometimes the connection fails, or the peer sends more than a chunk.
 * What arrives must be the start of what was written, and all of it before an end of stream.
 * Arguments: FIRST_SEED COUNT. */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <string.h>

#include "aiotbrdma_sockets.h"
#include "join.h"

_Thread_local uint64_t seed, random_state;

enum { TUNNELS = 6, ROUNDS = 3, MOST_BYTES = 1 << 20 };

struct program {
    int fd;
    size_t total, written, read;
    bool has_shut, has_ended, has_failed;
};

static tbr_pump *pumps[2];
static tbr_connection *connections[2];
static uint8_t bytes[2 * MOST_BYTES], buffer[MOST_BYTES];
static int server;
static struct sockaddr_in address;

static void open_end(unsigned side, uint32_t channel, struct program *program)
{
    int ours = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!connect(ours, (struct sockaddr *)&address, sizeof address));
    *program = (struct program){accept4(server, NULL, NULL, SOCK_NONBLOCK),
                                .total = below(one_in(2) ? 100 : MOST_BYTES)};
    CHECK(tbr_tunnel_new(pumps[side], 1 + channel, connections[side], channel, ours));
    CHECK(program->fd >= 0 && !close(ours));
}

static void hang_up(struct program *program)
{
    close(program->fd);
    program->fd = -1;
}

/* Each direction of each tunnel has other bytes. */
static void take_turn(struct program *program, const uint8_t *out, const uint8_t *in)
{
    size_t nbytes = smaller(1 + below(one_in(2) ? 50 : 300000), program->total - program->written);
    ssize_t count = nbytes ? send(program->fd, out + program->written, nbytes, MSG_NOSIGNAL) : 0;
    program->written += count > 0 ? (size_t)count : 0;
    program->has_failed |= count < 0 && errno != EAGAIN;
    if (program->written == program->total && !program->has_shut && one_in(3))
        program->has_shut = !shutdown(program->fd, SHUT_WR);
    count = recv(program->fd, buffer, 1 + below(sizeof buffer), 0);
    program->has_failed |= count < 0 && errno != EAGAIN;
    program->has_ended |= !count && !program->has_failed;
    if (count > 0) {
        CHECK(!memcmp(buffer, in + program->read, (size_t)count));
        program->read += (size_t)count;
    }
}

static void play_round(bool fails)
{
    struct program ends[TUNNELS][2];
    for (uint32_t tunnel = 0; tunnel < TUNNELS; tunnel++)
        for (unsigned side = 0; side < 2; side++)
            open_end(side, tunnel, &ends[tunnel][side]);
    /* The first is stalled until all others have ended, and the second may be given up. */
    bool is_rude = one_in(2);
    for (unsigned open = 2 * TUNNELS, turns = 0; open; turns++) {
        unsigned tunnel = (unsigned)below(TUNNELS), side = one_in(2);
        struct program *ours = &ends[tunnel][side], *theirs = &ends[tunnel][!side];
        if (fails && turns == 30 && one_in(2))
            tbr_connection_abort(connections[side], TBR_ABORTED);
        if (ours->fd < 0 || (!tunnel && side && open > 2))
            continue;
        bool may_fail = fails || (tunnel == 1 && is_rude);
        take_turn(ours, bytes + 2 * tunnel + side, bytes + 2 * tunnel + !side);
        CHECK(ours->read <= theirs->written);
        CHECK(!ours->has_ended || ours->read == theirs->written);
        CHECK(!ours->has_failed || may_fail);
        bool is_done = ours->has_ended && ours->written == ours->total;
        CHECK(!is_done || may_fail || ours->read == theirs->total);
        if (is_done || ours->has_failed || (may_fail && one_in(40))) {
            hang_up(ours);
            open--;
        }
    }
}

static void reap_all(void)
{
    for (int side = 0; side < 2; side++)
        for (int left = TUNNELS; left;) {
            struct pollfd ended = {.fd = tbr_pump_fd(pumps[side]), .events = POLLIN};
            CHECK(poll(&ended, 1, 60000) == 1);
            while (tbr_pump_reap(pumps[side]))
                left--;
        }
}

static void send_too_much(tbr_queue *queue)
{
    struct program program;
    open_end(1, TUNNELS, &program);
    CHECK(tbr_post(queue, connections[0], TBR_SEND | TBR_PROMPT << 8 | TUNNELS << 16, bytes,
                   TBR_CHUNK_BYTES + 1, 0, 0, 0, 0));
    CHECK(poll(&(struct pollfd){.fd = program.fd, .events = POLLIN}, 1, 60000) == 1);
    CHECK(recv(program.fd, buffer, 1, 0) < 0 && errno == ECONNRESET);
    hang_up(&program);
    struct tbr_connection_state state;
    tbr_connection_state(connections[1], &state);
    CHECK(state.status == TBR_PEER_FAULTY);
}

static void run(void)
{
    random_state = seed;
    fill_randomly(bytes, sizeof bytes);
    tbr_engine *engines[2];
    tbr_queue *queues[2];
    for (int side = 0; side < 2; side++) {
        CHECK((engines[side] = tbr_engine_new(2)) && (queues[side] = tbr_queue_new(engines[side])));
        CHECK((pumps[side] = tbr_pump_new(engines[side], one_in(2) ? 0 : 200)));
        connections[side] = tbr_connection_new(queues[side], 1, 60 * SECOND);
    }
    for (uint64_t rails = 1 + below(2); rails; rails--)
        join_by_rail(connections[0], connections[1]);
    bool fails = one_in(2);
    for (int round = 1; round <= ROUNDS; round++) {
        play_round(fails && round == ROUNDS);
        reap_all();
    }
    /* This tunnel is still open when the pumps are freed. */
    struct program ends[2];
    for (unsigned side = 0; side < 2; side++)
        open_end(side, 0, &ends[side]);
    if (!fails)
        send_too_much(queues[0]);
    for (int side = 0; side < 2; side++)
        tbr_connection_abort(connections[side], TBR_ABORTED);
    for (int side = 0; side < 2; side++) {
        tbr_pump_free(pumps[side]);
        tbr_engine_free(engines[side]);
        hang_up(&ends[side]);
    }
}

int main(int count, char **arguments)
{
    address = (struct sockaddr_in){AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    server = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(server, (struct sockaddr *)&address, sizeof address) && !listen(server, 1));
    CHECK(!getsockname(server, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    return run_seeds(count, arguments, run);
}
