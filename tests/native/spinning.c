/* A caller outwaits a link that holds its interrupts back, and spins no longer than that needs.
 * A thread whose spins fail sleeps instead. */
#include "core/link.h"
#include "core/session.h"
#include "engine/engine.h"
#include "join.h"

_Thread_local uint64_t seed, random_state;

static uint64_t spin_on_a_link_with(uint64_t round_trip)
{
    tbr_engine *engine = tbr_engine_new(1);
    tbr_connection *here = tbr_connection_new(tbr_queue_new(engine), 0, 60 * SECOND);
    join_by_rail(here, tbr_connection_new(tbr_queue_new(engine), 0, 60 * SECOND));
    for (connection_lock(here); !session_round_trip(here->session); connection_lock(here)) {
        connection_unlock(here);
        usleep(1000);
    }
    for (int sample = 0; sample < 200; sample++)
        pacing_round_trip(here->session->links[0], round_trip);
    uint64_t spin = connection_spin(here);
    connection_unlock(here);
    tbr_engine_free(engine);
    return spin;
}

static void spin_in_vain(uint64_t limit)
{
    for (uint64_t began = os_now(); spin_again(began, limit);) {
    }
    spin_end(false);
}

static void *keep_account(void *unused)
{
    for (int round = 0; round < 100; round++) {
        for (int count = 0; count < 10; count++) {
            CHECK(spin_limit(os_now(), SHORT_SPIN) == SHORT_SPIN);
            spin_end(true);
        }
        spin_in_vain(spin_limit(os_now(), LONG_SPIN));
    }
    uint64_t now = os_now();
    for (int failures = 0; spin_limit(now, SHORT_SPIN); failures++) {
        CHECK(failures < 5);
        spin_in_vain(SHORT_SPIN);
    }
    CHECK(!spin_limit(now, SHORT_SPIN));
    now = os_now() + SECOND;
    CHECK(!spin_limit(now, SHORT_SPIN));
    CHECK(spin_limit(now, SHORT_SPIN) > SHORT_SPIN);
    spin_in_vain(3 * SHORT_SPIN);
    CHECK(!spin_limit(now, SHORT_SPIN));
    return unused;
}

static void run(void)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, keep_account, NULL) && !pthread_join(thread, NULL));
    alarm(60);
    random_state = seed;
    uint64_t moderated = (128 + below(40)) * MICROSECOND;
    uint64_t spin = spin_on_a_link_with(moderated);
    CHECK(spin > moderated && spin < 2 * moderated);
    CHECK(spin_on_a_link_with((1 + below(50)) * MICROSECOND) == SHORT_SPIN);
    CHECK(spin_on_a_link_with((1 + below(50)) * MILLISECOND) == SHORT_SPIN);
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
