#include "spin.h"

#include <sched.h>

#include "os.h"
#include "util/numbers.h"

/* What a spin saves if it finds its answer and keeps its core. Any other costs the time it lost. */
#define WAKE_UP (40 * MICROSECOND)
#define CREDIT_LIMIT (400 * MICROSECOND)
/* So that one stall of a virtual machine overdraws nobody. */
#define LARGEST_CHARGE (300 * MICROSECOND)
#define CREDIT_AFTER_REST (3 * SHORT_SPIN)
#define LONGEST_REST (16 * MILLISECOND)
#define MOST_OVERDRAFTS 3

/* A yield this long gave another thread a turn. After a longer one, that thread computes. */
#define SHORTEST_TURN (3 * MICROSECOND)
#define LONGEST_TURN (700 * MICROSECOND)
/* A turn is little loss, since the other thread would have needed it anyway. */
#define COST_OF_A_TURN (5 * MICROSECOND)
#define YIELDS_AFTER_A_TURN 256
#define PAUSE_BEFORE_YIELD (16 * MICROSECOND)

static _Thread_local struct {
    uint64_t debt, rests_until;
    unsigned overdrafts;   /* since the debt was last 0 */
    uint64_t spun, lost;   /* in this spin: all its time, and what other threads cost it */
    unsigned early_yields; /* it takes turns on its core, probably with the peer */
} account;

/* A yield can cost a whole time slice, so it comes late, unless a recent one did good. */
static uint64_t pause_once(uint64_t now, bool is_late)
{
    if (!is_late && !account.early_yields) {
        os_relax();
        return 0;
    }
    sched_yield();
    uint64_t lost = os_now() - now;
    if (lost < SHORTEST_TURN) {
        account.early_yields -= account.early_yields > 0;
        return 0;
    }
    account.early_yields = lost < LONGEST_TURN ? YIELDS_AFTER_A_TURN : 0;
    return lost < LONGEST_TURN ? COST_OF_A_TURN : lost;
}

void spin_pause(uint64_t began)
{
    uint64_t now = os_now();
    pause_once(now, now - began >= PAUSE_BEFORE_YIELD);
}

uint64_t spin_limit(uint64_t now, uint64_t usual)
{
    account.spun = account.lost = 0;
    /* It sleeps once at least, and so is woken on a free core if there is one. */
    if (account.debt >= CREDIT_LIMIT) {
        if (now >= account.rests_until)
            account.debt = CREDIT_LIMIT - CREDIT_AFTER_REST;
        return 0;
    }
    /* The peer may sleep too. Both would go on so, unless one outwaits the other's waking. */
    bool has_rested = account.overdrafts && account.debt == CREDIT_LIMIT - CREDIT_AFTER_REST;
    return has_rested ? larger(usual, CREDIT_AFTER_REST) : usual;
}

bool spin_again(uint64_t began, uint64_t limit)
{
    uint64_t now = os_now();
    account.spun = now - began;
    if (account.spun >= limit)
        return false;
    account.lost += pause_once(now, account.spun >= SHORT_SPIN);
    return true;
}

void spin_end(bool has_found)
{
    uint64_t loss = has_found ? account.lost : account.spun;
    if (has_found && !loss) {
        account.debt -= smaller(account.debt, WAKE_UP);
        account.overdrafts = account.debt ? account.overdrafts : 0;
        return;
    }
    account.debt += smaller(loss, LARGEST_CHARGE);
    if (account.debt < CREDIT_LIMIT)
        return;
    uint64_t beyond_sleeping = loss - smaller(loss, WAKE_UP);
    account.rests_until =
        os_now() + smaller(beyond_sleeping << 2 * account.overdrafts, LONGEST_REST);
    account.overdrafts += account.overdrafts < MOST_OVERDRAFTS;
}
