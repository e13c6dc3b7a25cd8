/* Usage: simulator FIRST_SEED COUNT */
#include "world.h"

_Thread_local uint64_t seed, random_state;
struct world world;

static void settle(unsigned index)
{
    struct session *session = world.sides[index].session;
    if (world.now >= session_deadline(session))
        session_tick(session, world.now);
    if (session_end_status(session) && !session_finished(session)) {
        CHECK(world.is_ending);
        rails_quiesce(index);
        session_finish(session, world.now);
    }
    workload_reap(index);
}

/* Time creeps while anything can move, and otherwise jumps to the next event before `limit`. */
static void step(uint64_t limit, bool receives)
{
    uint64_t next = limit;
    bool active = rails_step(&next);
    for (unsigned index = 0; index < 2; index++) {
        settle(index);
        active |= receives && workload_receive(index, true);
        next = smaller(next, session_deadline(world.sides[index].session));
    }
    world.now = active ? world.now + below(4 * MICROSECOND) : larger(next, world.now + 1);
}

static void run_until(bool (*is_done)(void))
{
    uint64_t limit = world.now + 200 * SECOND;
    for (unsigned steps = 0; !is_done(); steps++) {
        CHECK(world.now < limit && steps < 1000000);
        step(limit, true);
    }
}

static bool all_is_reported(void)
{
    return workload_is_done(0) && workload_is_done(1);
}

static bool all_has_ended(void)
{
    for (unsigned lane = 0; lane < 2 * CHANNELS * LANE_KINDS; lane++)
        if (!world.sides[lane % 2].streams[lane / 4].receivers[lane / 2 % 2].finished)
            return false;
    return rails_are_gone() && session_finished(world.sides[0].session) &&
           session_finished(world.sides[1].session);
}

static void work_through_faults(void)
{
    uint64_t burst = 1 + below(8), pause = 10 * MICROSECOND << below(12);
    for (uint64_t actions = 10 + below(70); actions; actions--) {
        unsigned index = one_in(3);
        workload_act(index);
        workload_receive((unsigned)below(2), false);
        settle(0);
        settle(1);
        uint64_t until = world.now + below(pause);
        for (uint64_t steps = one_in(burst) ? below(24) : 0; steps && world.now < until; steps--)
            step(until, false);
    }
}

static void end(void)
{
    world.was_aborted = one_in(16);
    if (!world.was_aborted && !one_in(4)) {
        for (uint64_t steps = below(100); steps && !all_is_reported(); steps--)
            step(world.now + SECOND, true);
        world.has_faults = false;
        run_until(all_is_reported);
    }
    world.is_ending = true;
    world.has_faults = false;
    struct session *session = world.sides[below(2)].session;
    if (world.was_aborted)
        session_fail(session, TBR_ABORTED);
    else
        session_close(session, world.now);
    run_until(all_has_ended);
}

static void simulate(void)
{
    random_state = scramble(seed);
    world.now = SECOND;
    world.has_faults = true;
    world.is_ending = world.was_aborted = false;
    world.fault_odds = one_in(8) ? 0 : 8u << below(5);
    world.only_chains = one_in(5);
    world.fence_odds = world.only_chains ? 1 : one_in(2) ? 8 : 1 + below(2);
    world.rows_odds = one_in(3) ? 1 : 8;
    world.only_reads = !world.only_chains && one_in(5);
    world.memory_refuses = !world.only_chains && one_in(4);
    world.halts = one_in(2);
    workload_init(0);
    workload_init(1);
    rails_init();
    work_through_faults();
    end();
    /* If the last rail dies during the goodbyes, one end cannot know that the other is done. */
    CHECK(world.was_aborted || session_end_status(world.sides[0].session) == TBR_CLOSED ||
          session_end_status(world.sides[1].session) == TBR_CLOSED);
    for (unsigned index = 0; index < 2; index++) {
        for (unsigned channel = 0; channel < CHANNELS; channel++) {
            workload_restore(&world.sides[index].streams[channel]);
            model_check(&world.sides[index].streams[channel]);
        }
        session_free(world.sides[index].session);
    }
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, simulate);
}
