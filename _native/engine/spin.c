/* Waking a thread costs more than a small operation, so threads spin briefly, while that pays.
 *
 * It does not pay where answers take long, nor on a core that another thread wants. A spinner
 * yields, and learns from how long that took who else is there. */
#include "engine.h"

enum { FREE_FAILURES = 2, LARGEST_PENALTY = 8 };

#define LONGEST_WAIT_WORTH_A_SPIN (300 * MICROSECOND)
#define YIELD_AFTER (4 * MICROSECOND)
/* A yield takes this long if another thread had a turn, and this long if that one computes. */
#define A_TURN (3 * MICROSECOND)
#define A_TIME_SLICE (700 * MICROSECOND)
#define SUSPECT_YIELDS 8
#define SHORTEST_REST (2 * MILLISECOND)
#define LONGEST_REST (256 * MILLISECOND)
#define TURNS_BEFORE_MOVING 4
#define SHORTEST_STAY (250 * MICROSECOND)
#define LONGEST_STAY (32 * MILLISECOND)

/* Other work has the cores, so no thread of this process spins until then. */
static _Atomic uint64_t crowded_until, rest;
static _Thread_local struct {
    unsigned suspicion, turns;
    uint64_t stay, stays_until;
    bool is_shared, wants_to_move;
} sharing;

/* A hypervisor also takes a core away at times, but not at nearly every yield. Each new try costs a
 * time slice, so while they fail the rests grow. */
static void note_crowd(uint64_t now)
{
    if (sharing.suspicion && now >= crowded_until) {
        rest = clamp(4 * rest, SHORTEST_REST, LONGEST_REST);
        crowded_until = now + rest;
    }
    sharing.suspicion = SUSPECT_YIELDS;
}

/* A thread that is woken may land on its waker's core. Two that then yield to each other stay there
 * for milliseconds, at half their speed or less. But one that sleeps is woken on a free core. If
 * there is none, it soon shares a core again, and then stays for longer. */
static void note_turn(uint64_t now)
{
    if (++sharing.turns < TURNS_BEFORE_MOVING || now < sharing.stays_until)
        return;
    bool was_in_vain = now - sharing.stays_until < sharing.stay + 4 * SHORTEST_STAY;
    sharing.stay = was_in_vain ? smaller(2 * sharing.stay + SHORTEST_STAY, LONGEST_STAY) : 0;
    sharing.stays_until = now + sharing.stay;
    sharing.turns = 0;
    sharing.wants_to_move = true;
}

static void note_yield(uint64_t now, uint64_t lost)
{
    if (lost > A_TIME_SLICE) {
        note_crowd(now);
        return;
    }
    if (sharing.suspicion && !--sharing.suspicion)
        rest = rest / 4;
    sharing.is_shared = lost >= A_TURN;
    if (sharing.is_shared)
        note_turn(now);
    else
        sharing.turns = 0;
}

/* thunderbolt-net holds interrupts back for 128 us, so a short spin would always end too soon. */
uint64_t spin_for_answer(const tbr_connection *connection)
{
    uint64_t needed = session_round_trip(connection->session) * 3 / 2;
    return needed > SHORT_SPIN && needed <= LONGEST_WAIT_WORTH_A_SPIN ? needed : SHORT_SPIN;
}

uint64_t spin_limit(struct spin_record *record, uint64_t now, uint64_t usual)
{
    bool moves = sharing.wants_to_move;
    sharing.wants_to_move = false;
    if (moves || now < crowded_until)
        return 0;
    if (record->skips) {
        record->is_trial = !--record->skips;
        return 0;
    }
    /* The peer may have given up spinning too. Both would stay asleep, unless one outwaits the
     * other's waking. */
    return record->is_trial ? larger(usual, 3 * SHORT_SPIN) : usual;
}

void spin_record(struct spin_record *record, bool paid)
{
    bool was_trial = record->is_trial;
    record->is_trial = false;
    if (paid) {
        record->penalty /= was_trial ? 1 : 2;
        return;
    }
    record->penalty += record->penalty < LARGEST_PENALTY;
    record->skips = record->penalty > FREE_FAILURES ? 1u << (record->penalty - FREE_FAILURES) : 0;
}

bool spin_again(uint64_t began, uint64_t limit)
{
    uint64_t before = os_now();
    if (before - began >= limit)
        return false;
    if (before - began < YIELD_AFTER && !sharing.is_shared) {
        os_relax();
    } else {
        sched_yield();
        uint64_t now = os_now();
        note_yield(now, now - before);
    }
    return true;
}
