/* Two whole engines in one process, for the sanitizers: each caller posts, cancels, closes regions
 * and replaces rails while the engines' threads move bytes. Usage: threads FIRST_SEED COUNT */
#include <poll.h>
#include <pthread.h>
#include <string.h>

#include "aiotbrdma.h"
#include "check.h"
#include "join.h"

_Thread_local uint64_t seed, random_state;

enum {
    SLOTS = 8,
    SLOT_BYTES = 600000,
    SMALL_BYTES = 2000,
    ARENA_BYTES = 2 * SLOTS * SLOT_BYTES,
    ROUNDS = 150,
    RAILS = 3,
    ARENA = 1,
    COUNTER = 2,
    FRAGILE = 3
};

struct slot {
    uint64_t operation, offset, nbytes;
    uint8_t *written, *read;
    bool is_reading, was_cancelled, is_fragile;
};

struct side {
    tbr_engine *engine;
    tbr_queue *queue;
    tbr_connection *connection;
    uint64_t seed, head, counter, added, unused_from;
    uint8_t *arena, *fragile;
    struct slot slots[SLOTS];
    unsigned busy;
};

static uint64_t post(struct side *side, unsigned index, unsigned opcode, void *local)
{
    struct slot *slot = &side->slots[index];
    side->busy++;
    return tbr_post(side->queue, side->connection, opcode | index % 2 << 16, local, slot->nbytes,
                    slot->is_fragile ? FRAGILE : ARENA, slot->offset, 0, index);
}

static void release(struct slot *slot)
{
    free(slot->written);
    free(slot->read);
    slot->written = slot->read = NULL;
}

static void complete(struct side *side, const struct tbr_completion *completion)
{
    side->busy--;
    if (completion->user_data == SLOTS) {
        CHECK(!completion->status && completion->value == side->added++);
        return;
    }
    struct slot *slot = &side->slots[completion->user_data];
    slot->operation = 0;
    CHECK(!completion->status || slot->was_cancelled ||
          (slot->is_fragile && completion->status == TBR_NO_REGION));
    if (!slot->was_cancelled && !slot->is_reading) {
        slot->is_reading = true;
        slot->operation = post(side, (unsigned)completion->user_data, TBR_READ, slot->read);
        return;
    }
    CHECK(slot->was_cancelled || slot->is_fragile ||
          !memcmp(slot->written, slot->read, slot->nbytes));
    release(slot);
}

static void reap(struct side *side)
{
    unsigned flags = one_in(2) ? TBR_POLL_LAST : 0;
    uint64_t tail = tbr_poll(side->queue, side->head, one_in(2) ? side->connection : NULL, flags);
    if (tail == side->head && flags) {
        CHECK(poll(&(struct pollfd){tbr_queue_fd(side->queue), POLLIN, 0}, 1, 30000) == 1);
        tail = tbr_poll(side->queue, side->head, NULL, TBR_POLL_WOKEN);
    }
    for (; side->head != tail; side->head++) {
        const struct tbr_completion *completion =
            &tbr_completions(side->queue)[side->head % TBR_RING_ENTRIES];
        if (completion->status != TBR_EVENT)
            complete(side, completion);
    }
}

static void replace_fragile_region(struct side *side)
{
    tbr_unregister(side->engine, FRAGILE);
    free(side->fragile);
    side->fragile = calloc(1, ARENA_BYTES);
    CHECK(!tbr_register(side->engine, FRAGILE, side->fragile, ARENA_BYTES, 0, 7, NULL));
}

/* A read that was cancelled or repeated may still be answered while a later write lands. That
 * answer is discarded, but TSan sees a race. So there, only a range that was never read is written
 * again. */
static void avoid_earlier_reads(struct side *side, struct slot *slot, const struct slot *before)
{
    if (before->nbytes && !before->is_reading) {
        slot->offset = before->offset;
        slot->nbytes = smaller(slot->nbytes, before->nbytes);
        return;
    }
    if (side->unused_from + slot->nbytes > ARENA_BYTES - ROUNDS * SMALL_BYTES)
        slot->nbytes = 1 + slot->nbytes % SMALL_BYTES;
    slot->offset = side->unused_from;
    side->unused_from += slot->nbytes;
}

static void act(struct side *side)
{
    unsigned index = (unsigned)below(SLOTS);
    struct slot *slot = &side->slots[index];
    if (one_in(20)) {
        replace_fragile_region(side);
    } else if (one_in(6)) {
        side->busy++;
        tbr_post(side->queue, side->connection, TBR_FETCH_ADD | 5 << 16, NULL, 0, COUNTER, 0, 1,
                 SLOTS);
    } else if (!slot->operation) {
        struct slot before = *slot;
        *slot = (struct slot){.offset = index * SLOT_BYTES,
                              .nbytes = 1 + below(one_in(2) ? SLOT_BYTES : SMALL_BYTES),
                              .is_fragile = one_in(4)};
        if (UNDER_TSAN)
            avoid_earlier_reads(side, slot, &before);
        fill_randomly(slot->written = malloc(slot->nbytes), slot->nbytes);
        slot->read = malloc(slot->nbytes);
        slot->operation = post(side, index, TBR_WRITE, slot->written);
    } else if (one_in(3)) {
        tbr_cancel(slot->operation);
        slot->was_cancelled = true;
        release(slot);
    }
}

static void *call(void *argument)
{
    struct side *side = argument;
    random_state = scramble(seed = side->seed) + (uintptr_t)side % 251;
    for (int round = 0; round < ROUNDS; round++) {
        act(side);
        if (side->busy && one_in(2))
            reap(side);
        if (one_in(ROUNDS))
            tbr_rail_detach(side->connection, 1 + (int)below(RAILS - 1), one_in(2));
    }
    while (side->busy)
        reap(side);
    return NULL;
}

static void run(void)
{
    struct side sides[2] = {{.seed = seed}, {.seed = seed}};
    pthread_t callers[2];
    random_state = scramble(seed);
    for (struct side *side = sides; side < sides + 2; side++) {
        CHECK((side->engine = tbr_engine_new(1 + (unsigned)below(4))));
        CHECK((side->queue = tbr_queue_new(side->engine)));
        CHECK((side->connection = tbr_connection_new(side->queue, 0, 60 * SECOND)));
        side->arena = calloc(1, ARENA_BYTES);
        CHECK(!tbr_register(side->engine, ARENA, side->arena, ARENA_BYTES, 0, 7, NULL));
        CHECK(!tbr_register(side->engine, COUNTER, &side->counter, 8, 0, 7, side->connection));
    }
    for (int rail = 0; rail < RAILS; rail++)
        join_by_rail(sides[0].connection, sides[1].connection);
    for (int at = 0; at < 2; at++)
        CHECK(!pthread_create(&callers[at], NULL, call, &sides[at]));
    for (int at = 0; at < 2; at++)
        pthread_join(callers[at], NULL);
    for (int at = 0; at < 2; at++) {
        if (one_in(2))
            tbr_connection_free(sides[at].connection);
        tbr_engine_free(sides[at].engine);
        CHECK(sides[at].counter == sides[!at].added);
        free(sides[at].arena);
        free(sides[at].fragile);
    }
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
