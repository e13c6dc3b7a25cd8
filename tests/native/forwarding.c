/* Three forwarders in a line, and relayed rails through them whose programs write, stall and hang
 * up at random. Channels are used again. Sometimes a connection fails, or a neighbour sends more
 * than a chunk. What arrives must be the start of what was written, and all of it if nothing
 * failed. Arguments: FIRST_SEED COUNT. */
#include <errno.h>
#include <poll.h>
#include <string.h>

#include "aiotbrdma_relay.h"
#include "join.h"

_Thread_local uint64_t seed, random_state;

enum { RELAYS = 3, RAILS = 6, ROUNDS = 3, MOST_BYTES = 1 << 20 };

struct program {
    int fd;
    size_t total, written, read;
};

static tbr_forwarder *forwarders[RELAYS];
static tbr_connection *to_next[RELAYS], *to_last[RELAYS];
static uint8_t bytes[2 * MOST_BYTES], buffer[MOST_BYTES];

static struct tbr_leg leg_of(tbr_connection *connection, uint32_t channel, struct program *program)
{
    if (connection)
        return (struct tbr_leg){connection, channel, -1};
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, sockets));
    *program = (struct program){sockets[0], .total = below(one_in(2) ? 100 : MOST_BYTES)};
    return (struct tbr_leg){NULL, 0, sockets[1]};
}

static void open_rail(uint32_t channel, struct program ends[2])
{
    for (int at = RELAYS - 1; at >= 0; at--) {
        struct tbr_leg legs[] = {leg_of(to_last[at], channel, &ends[0]),
                                 leg_of(to_next[at], channel, &ends[1])};
        CHECK(!tbr_forward(forwarders[at], 1 + channel, legs));
        for (int side = 0; side < 2; side++)
            CHECK(legs[side].connection || !close(legs[side].socket_fd));
    }
}

static void hang_up(struct program *program)
{
    close(program->fd);
    program->fd = -1;
}

/* Each direction of each rail has other bytes. Returns false at the end of the stream. */
static bool take_turn(struct program *program, const uint8_t *out, const uint8_t *in)
{
    size_t nbytes = smaller(1 + below(one_in(2) ? 50 : 300000), program->total - program->written);
    ssize_t count = send(program->fd, out + program->written, nbytes, MSG_NOSIGNAL);
    program->written += count > 0 ? (size_t)count : 0;
    if ((count = recv(program->fd, buffer, 1 + below(sizeof buffer), 0)) <= 0)
        return count && errno == EAGAIN;
    CHECK(!memcmp(buffer, in + program->read, (size_t)count));
    program->read += (size_t)count;
    return true;
}

static void play_round(bool fails)
{
    struct program ends[RAILS][2];
    for (uint32_t rail = 0; rail < RAILS; rail++)
        open_rail(rail, ends[rail]);
    /* The first rail is stalled until all others have ended, and the second may be given up. */
    bool is_rude = one_in(2);
    for (unsigned open = 2 * RAILS, turns = 0; open; turns++) {
        unsigned rail = (unsigned)below(RAILS), side = one_in(2);
        struct program *ours = &ends[rail][side], *theirs = &ends[rail][!side];
        if (fails && turns == 30 && one_in(2))
            tbr_connection_abort(to_next[below(RELAYS - 1)], TBR_ABORTED);
        if (ours->fd < 0 || (!rail && side && open > 2))
            continue;
        bool may_be_short = fails || (rail == 1 && is_rude);
        bool goes_on = take_turn(ours, bytes + 2 * rail + side, bytes + 2 * rail + !side);
        bool is_done = ours->read == theirs->total && theirs->read == ours->total;
        CHECK(ours->read <= theirs->written);
        CHECK(goes_on || is_done || may_be_short);
        if (!goes_on || is_done || (may_be_short && one_in(40))) {
            hang_up(ours);
            open--;
        }
    }
}

static void reap_all(void)
{
    for (int at = 0; at < RELAYS; at++)
        for (int left = RAILS; left;) {
            struct pollfd ended = {.fd = tbr_forwarder_fd(forwarders[at]), .events = POLLIN};
            CHECK(poll(&ended, 1, 60000) == 1);
            while (tbr_forwarder_reap(forwarders[at]))
                left--;
        }
}

static void send_too_much(tbr_queue *queue)
{
    struct program program;
    struct tbr_leg legs[] = {leg_of(to_last[1], RAILS, NULL), leg_of(NULL, 0, &program)};
    CHECK(!tbr_forward(forwarders[1], 99, legs) && !close(legs[1].socket_fd));
    CHECK(tbr_post(queue, to_next[0], TBR_SEND | TBR_PROMPT << 8 | RAILS << 16, bytes,
                   TBR_CHUNK_BYTES + 1, 0, 0, 0, 0));
    CHECK(poll(&(struct pollfd){.fd = program.fd, .events = POLLIN}, 1, 60000) == 1);
    CHECK(!recv(program.fd, buffer, 1, 0));
    hang_up(&program);
    struct tbr_connection_state state;
    tbr_connection_state(to_last[1], &state);
    CHECK(state.status == TBR_PEER_FAULTY);
}

static void run(void)
{
    random_state = seed;
    fill_randomly(bytes, sizeof bytes);
    tbr_engine *engines[RELAYS];
    tbr_queue *queues[RELAYS];
    for (int at = 0; at < RELAYS; at++) {
        CHECK((engines[at] = tbr_engine_new(2)) && (queues[at] = tbr_queue_new(engines[at])));
        CHECK((forwarders[at] = tbr_forwarder_new(engines[at], one_in(2) ? 0 : 200)));
        if (!at)
            continue;
        to_next[at - 1] = tbr_connection_new(queues[at - 1], 1, 60 * SECOND);
        to_last[at] = tbr_connection_new(queues[at], 2, 60 * SECOND);
        for (uint64_t rails = 1 + below(2); rails; rails--)
            join_by_rail(to_next[at - 1], to_last[at]);
    }
    bool fails = one_in(2);
    for (int round = 1; round <= ROUNDS; round++) {
        play_round(fails && round == ROUNDS);
        reap_all();
    }
    /* This rail is still open when the forwarders are freed. */
    struct program ends[2];
    open_rail(0, ends);
    if (!fails)
        send_too_much(queues[0]);
    for (int at = 1; at < RELAYS; at++) {
        tbr_connection_abort(to_next[at - 1], TBR_ABORTED);
        tbr_connection_abort(to_last[at], TBR_ABORTED);
    }
    for (int at = 0; at < RELAYS; at++) {
        tbr_forwarder_free(forwarders[at]);
        tbr_engine_free(engines[at]);
    }
    for (int side = 0; side < 2; side++)
        hang_up(&ends[side]);
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
