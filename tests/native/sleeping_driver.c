/* A rail whose driver may sleep, as a verbs device's does. No call that could is made under the
 * connection's lock, and no operation completes while its memory is still registered. */
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "check.h"
#include "engine/engine.h"

_Thread_local uint64_t seed, random_state;

enum { KEY = 1, NBYTES = 300000, TIMEOUT_SECONDS = 60 };

static struct {
    const struct rail_kind *socket;
    struct rail_kind kind;
    tbr_connection *connection;
    atomic_bool is_registered, stores_for_ever;
    atomic_int tidyings, stops, closes;
} driver;

/* Under the lock, this would never return. */
static void sleep_in_driver(void)
{
    struct tbr_connection_state state;
    tbr_connection_state(driver.connection, &state);
    usleep((useconds_t)below(2000));
}

static ssize_t driver_read(tbr_rail *rail, const struct space *spaces, unsigned count,
                           bool *spoiled)
{
    rail->is_storing = driver.stores_for_ever && spaces->extent.owner;
    driver.is_registered |= rail->is_storing;
    return rail->is_storing ? 0 : driver.socket->read(rail, spaces, count, spoiled);
}

static bool driver_forget(tbr_rail *rail, const void *owner)
{
    (void)rail, (void)owner;
    return driver.is_registered;
}

static void driver_tidy(tbr_rail *rail)
{
    (void)rail;
    sleep_in_driver();
    driver.is_registered = false;
    driver.tidyings++;
}

static void driver_stop_storing(tbr_rail *rail)
{
    sleep_in_driver();
    rail->is_storing = driver.stores_for_ever = false;
    driver.stops++;
}

static void driver_close(tbr_rail *rail)
{
    sleep_in_driver();
    driver.socket->close(rail);
    driver.is_registered = false;
    driver.closes++;
}

static void join(tbr_connection *here, tbr_connection *there)
{
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    tbr_rail *ours = tbr_tcp_rail(sockets[0]), *theirs = tbr_tcp_rail(sockets[1]);
    driver.kind = *(driver.socket = ours->kind);
    driver.kind.read = driver_read;
    driver.kind.forget = driver_forget;
    driver.kind.tidy = driver_tidy;
    driver.kind.stop_storing = driver_stop_storing;
    driver.kind.close = driver_close;
    ours->kind = &driver.kind;
    driver.connection = here;
    struct tbr_rail_options options = {.checksum = true};
    CHECK(!tbr_rail_attach(here, ours, &options) && !tbr_rail_attach(there, theirs, &options));
    close(sockets[0]);
    close(sockets[1]);
}

static uint64_t status_of_next(tbr_queue *queue, uint64_t *head)
{
    for (;;) {
        while (tbr_poll(queue, *head, NULL, TBR_POLL_LAST | TBR_POLL_SLEEP) == *head) {
        }
        uint64_t status = tbr_completions(queue)[(*head)++ % TBR_RING_ENTRIES].status;
        if (status != TBR_EVENT)
            return status;
    }
}

static void run(void)
{
    static uint8_t source[NBYTES], target[NBYTES];
    alarm(TIMEOUT_SECONDS);
    random_state = seed;
    memset(&driver, 0, sizeof driver);
    fill_randomly(source, NBYTES);
    tbr_engine *ours = tbr_engine_new(2), *theirs = tbr_engine_new(2);
    tbr_queue *queue = tbr_queue_new(ours);
    tbr_connection *here = tbr_connection_new(queue, 0, TIMEOUT_SECONDS * SECOND);
    join(here, tbr_connection_new(tbr_queue_new(theirs), 0, TIMEOUT_SECONDS * SECOND));
    CHECK(!tbr_register(theirs, KEY, source, NBYTES, 0, TBR_MAY_READ, NULL));
    uint64_t head = 0;

    driver.is_registered = true;
    tbr_post(queue, here, TBR_READ | TBR_PROMPT << 8, target, NBYTES, KEY, 0, 0, 0);
    CHECK(status_of_next(queue, &head) == TBR_OK && !memcmp(source, target, NBYTES));
    CHECK(!driver.is_registered && driver.tidyings == 1);

    driver.stores_for_ever = true;
    uint64_t read = tbr_post(queue, here, TBR_READ | TBR_PROMPT << 8, target, NBYTES, KEY, 0, 0, 0);
    while (!driver.is_registered)
        usleep(100);
    if (seed % 3 == 0)
        tbr_cancel(read);
    else if (seed % 3 == 1)
        tbr_connection_abort(here, TBR_ABORTED);
    else
        tbr_rail_detach(here, 0, false), tbr_cancel(read);
    CHECK(driver.stops + driver.closes);
    CHECK(status_of_next(queue, &head) != TBR_OK && !driver.is_registered);
    tbr_engine_free(ours);
    tbr_engine_free(theirs);
    CHECK(driver.closes == 1);
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
