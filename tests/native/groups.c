/* Two ranks of a group in one process, for the sanitizers. They sum or swap arrays on their own
 * threads and on the group's, disagree at times, and are stopped at any moment. For some seeds the
 * second rank sends nonsense. Usage: groups FIRST_SEED COUNT */
#include <poll.h>

#include "collectives/group.h"
#include "join.h"

_Thread_local uint64_t seed, random_state;

enum { ROUNDS = 12, MOST_PIECES = 7, CHANNEL = 1, NOTICE_CHANNEL = 2, DIRECT_CHANNEL = 3 };

struct rank {
    tbr_engine *engine;
    tbr_queue *queue;
    tbr_connection *connection;
    tbr_group *group;
    uint32_t number;
    uint64_t seed;
    bool may_fail, trusts;
};

static uint64_t place(enum tbr_array array, uint64_t offset)
{
    return (uint64_t)array << TBR_ARRAY_SHIFT | offset;
}

/* Each rank sends all its pieces, and adds the other's to them, or takes those in their place. */
static int exchange(struct rank *rank, uint8_t *array, uint32_t pieces, uint32_t nbytes, char label,
                    bool swaps)
{
    struct tbr_step sends[MOST_PIECES], stores[MOST_PIECES];
    for (uint32_t at = 0; at < pieces; at++) {
        uint64_t piece = place(TBR_OUT, at * nbytes);
        sends[at] = (struct tbr_step){.first = piece, .nbytes = nbytes, .is_direct = swaps};
        stores[at] = (struct tbr_step){piece,  place(TBR_PIECE, 0), piece, nbytes,
                                       at + 1, .is_direct = swaps};
    }
    struct tbr_schedule schedule = {
        .label = {(uint8_t)label},
        .reduction = TBR_UINT8 | TBR_SUM,
        .teller = -1,
        .is_eager = true,
        .source_bytes = pieces * nbytes,
        .out_bytes = pieces * nbytes,
        .sends = sends,
        .stores = stores,
        .send_count = pieces,
        .store_count = pieces,
    };
    bool waits = (pieces + nbytes + rank->number) % 3;
    int outcome = (waits ? tbr_group_run : tbr_group_start)(rank->group, &schedule, array, array);
    while (outcome == TBR_RUNNING) {
        if (!waits)
            poll(&(struct pollfd){tbr_group_fd(rank->group), POLLIN, 0}, 1, -1);
        outcome =
            waits ? tbr_group_run(rank->group, NULL, NULL, NULL) : tbr_group_outcome(rank->group);
    }
    return outcome;
}

static void *take_part(void *argument)
{
    struct rank *rank = argument;
    random_state = scramble(seed = rank->seed); /* both ranks choose alike */
    for (int round = 0, outcome = 0; round < ROUNDS && outcome <= TBR_MISMATCHED; round++) {
        uint32_t pieces = 1 + (uint32_t)below(MOST_PIECES),
                 nbytes = TBR_PIECE_BYTES >> below(4) * 4;
        bool disagrees = one_in(5), swaps = one_in(2);
        uint8_t *array =
            memset(malloc(pieces * nbytes), round + (int)rank->number, pieces * nbytes);
        outcome =
            exchange(rank, array, pieces, nbytes, disagrees && rank->number ? 'b' : 'a', swaps);
        CHECK(outcome == (disagrees ? TBR_MISMATCHED : TBR_FINISHED) || rank->may_fail);
        uint8_t expected = (uint8_t)(outcome ? round + (int)rank->number
                                     : swaps ? round + !rank->number
                                             : 2 * round + 1);
        if (outcome == TBR_MISMATCHED || (outcome == TBR_FINISHED && rank->trusts))
            CHECK(array[0] == expected && !memcmp(array, array + 1, pieces * nbytes - 1));
        free(array);
    }
    return NULL;
}

static uint64_t odd_number(uint64_t usual)
{
    return one_in(12) ? random_word() >> below(64) : usual;
}

/* Mostly what a rank would send, so that it gets far. */
static void send_nonsense(struct rank *rank, uint8_t *block)
{
    static struct header message[TBR_PIECE_BYTES / sizeof(struct header) + 3];
    uint64_t head = 0, collective = 0;
    for (int count = 0; count < 40; count++) {
        uint32_t nbytes = count % 4 ? TBR_PIECE_BYTES >> below(4) * 4 : 0;
        *message = (struct header){
            .collective = odd_number(collective += one_in(12)),
            .taken = odd_number(0),
            .nbytes = (uint32_t)odd_number(nbytes),
            .offset = odd_number(0),
            .is_label = (uint8_t)odd_number(!nbytes),
            .carriage = (uint8_t)odd_number(nbytes ? below(3) : FOLLOWS),
            .maps_block = one_in(2),
            .label = {'a'},
        };
        tbr_memory_identify(block, &message->block_fd, &message->block_inode);
        uint64_t size = odd_number(sizeof *message + (message->carriage ? 0 : nbytes));
        uint64_t channel = one_in(20) ? NOTICE_CHANNEL : one_in(6) ? DIRECT_CHANNEL : CHANNEL;
        uint64_t operation = tbr_post(rank->queue, rank->connection, TBR_SEND | channel << 16,
                                      message, smaller(size, sizeof message), 0, 0, 0, 0);
        uint64_t tail = tbr_poll(rank->queue, head, NULL, TBR_POLL_LAST | TBR_POLL_SLEEP);
        bool has_ended = false;
        for (uint64_t at = head; at < tail; at++)
            has_ended |= tbr_completions(rank->queue)[at % TBR_RING_ENTRIES].operation == operation;
        if (!has_ended)
            tbr_cancel(operation);
        head = tail;
    }
}

/* As when the thread that stops a group loses its core half-way, and the group's own has left. */
static void start_during_stop(struct rank *rank)
{
    rank->group->is_stopping = true;
    pthread_cond_signal(&rank->group->has_work);
    usleep(2000);
    static uint8_t array[TBR_PIECE_BYTES];
    struct tbr_schedule schedule = {.teller = -1, .out_bytes = sizeof array};
    CHECK(tbr_group_start(rank->group, &schedule, array, array) == TBR_STOPPED);
}

static void run(void)
{
    random_state = scramble(seed + 1000000);
    bool is_hostile = one_in(2), is_stopped = !is_hostile && one_in(2);
    struct rank ranks[2];
    pthread_t threads[2];
    for (uint32_t at = 0; at < 2; at++) {
        struct rank *rank = &ranks[at];
        *rank = (struct rank){.number = at,
                              .seed = seed,
                              .may_fail = is_hostile || is_stopped,
                              .trusts = !is_hostile};
        CHECK((rank->engine = tbr_engine_new(2)) && (rank->queue = tbr_queue_new(rank->engine)));
        CHECK((rank->connection = tbr_connection_new(rank->queue, 0, 60 * SECOND)));
        struct tbr_neighbour other = {rank->connection, CHANNEL, NOTICE_CHANNEL, DIRECT_CHANNEL,
                                      true};
        CHECK((rank->group = tbr_group_new(rank->engine, at, 2, &other, 1,
                                           &(struct tbr_relay){0, !at, -1}, 1)));
    }
    for (uint64_t rails = 1 + below(3); rails; rails--)
        join_by_rail(ranks[0].connection, ranks[1].connection);
    for (int at = 0; at < 2 - is_hostile; at++)
        CHECK(!pthread_create(&threads[at], NULL, take_part, &ranks[at]));
    uint8_t *block = tbr_memory_new(TBR_PIECE_BYTES);
    if (is_hostile)
        send_nonsense(&ranks[1], block);
    if (is_stopped) {
        usleep((unsigned)below(5000));
        tbr_group_stop(ranks[1].group);
    }
    if (is_hostile || is_stopped)
        tbr_connection_abort(ranks[1].connection, TBR_ABORTED);
    for (int at = 0; at < 2 - is_hostile; at++)
        pthread_join(threads[at], NULL);
    if (!is_hostile && !is_stopped)
        start_during_stop(&ranks[0]);
    for (int at = 0; at < 2; at++) {
        tbr_group_free(ranks[at].group);
        tbr_engine_free(ranks[at].engine);
    }
    tbr_memory_free(block);
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
