/* Moving bytes between a rail and its link. Every function here is entered with the connection's
 * lock, except port_serve; reading and writing release it meanwhile. */
#include <errno.h>

#include "engine.h"

/* How long a thread stays with one rail while others may be waiting. */
enum { TURN_ROUNDS = 4, OUTPUT_TOKEN = 1, NUDGE_TOKEN = 2 };
#define BULK_BYTES (40 * KIB)
#define ANSWER_BYTES (512 * KIB)

static uint64_t token_of(const struct port *port)
{
    return (uintptr_t)port;
}

/* Whether any call on the rail, arming its watch included, would wait for another thread's copy.
 * That thread settles the connection afterwards, and so does what is left undone meanwhile. */
static bool is_held(const struct port *port)
{
    return port->rail->kind->has_one_mutex && (port->reading || port->writing);
}

static void arm_input(struct port *port, unsigned interests)
{
    os_arm(port->connection->engine->poller, port->rail->fd, token_of(port), interests);
    port->input_armed = interests != OS_NOTHING;
}

static bool may_do_io(struct port *port)
{
    tbr_connection *connection = port->connection;
    while (connection->pausing)
        pthread_cond_wait(&connection->calm, &connection->lock);
    return port->link && !link_is_done(port->link) && !is_held(port) &&
           (!session_end_status(connection->session) || session_finished(connection->session));
}

static void begin_io(struct port *port, bool *activity)
{
    assert(!*activity && !port->connection->pausing);
    if (port->rail->kind->has_one_mutex && session_load(port->connection->session) > BULK_BYTES) {
        /* The poller would poll it when input came, and hold up every other rail's watch. */
        if (port->input_armed)
            arm_input(port, OS_NOTHING);
        /* Starts a thread for the other rails and the timers, if this is the only one. */
        threads_have_spare(port->connection->engine);
    }
    *activity = true;
    port->users++;
    port->connection->busy++;
    connection_unlock(port->connection);
}

static uint64_t end_io(struct port *port, bool *activity, ssize_t outcome)
{
    tbr_connection *connection = port->connection;
    uint64_t now = outcome ? os_now() : 0;
    connection_end_call(connection);
    assert(*activity && port->users);
    *activity = false;
    port->users--;
    if (outcome == -EFAULT)
        link_meet_fault(port->link, activity == &port->reading);
    else if (outcome < 0)
        link_fail(port->link, (int)-outcome);
    return now;
}

static void store_held(struct port *port)
{
    while (link_place_held(port->link)) {
        /* A thread that waits to quiesce the connection must find none of them placed. */
        bool unlocks = !port->connection->pausing;
        if (unlocks)
            begin_io(port, &port->reading);
        link_store_held(port->link);
        if (unlocks)
            end_io(port, &port->reading, 0);
        link_finish_held(port->link);
    }
}

/* These two return whether any bytes moved. */

bool port_read(struct port *port)
{
    if (!may_do_io(port) || port->reading)
        return false;
    struct space spaces[2];
    unsigned count = link_expect(port->link, spaces);
    bool spoiled = false;
    begin_io(port, &port->reading);
    ssize_t outcome = port->rail->kind->read(port->rail, spaces, count, &spoiled);
    size_t nbytes = outcome > 0 ? (size_t)outcome : 0;
    link_digest(port->link, nbytes, spoiled);
    uint64_t now = end_io(port, &port->reading, outcome);
    port->storing = port->rail->is_storing;
    port->read_bytes += nbytes;
    if (nbytes && nbytes < BULK_BYTES)
        latency_note_small_read(port->connection, now);
    if (count > 1)
        port->unanswered = nbytes >= spaces[0].nbytes ? port->unanswered + nbytes : 0;
    if (port->storing)
        link_received_part(port->link, nbytes, now);
    else
        link_received(port->link, nbytes, now);
    store_held(port);
    return nbytes != 0;
}

bool port_write(struct port *port)
{
    if (!may_do_io(port) || port->writing || port->blocked || !link_has_output(port->link) ||
        !link_fill(port->link, os_now()))
        return false;
    port->rung = false;
    begin_io(port, &port->writing);
    unsigned count;
    const struct piece *pieces = link_seal(port->link, &count);
    ssize_t outcome = pieces ? port->rail->kind->write(port->rail, pieces, count) : -EFAULT;
    size_t nbytes = outcome > 0 ? (size_t)outcome : 0;
    port->blocked =
        !link_sent(port->link, nbytes, end_io(port, &port->writing, outcome)) && !port->rung;
    return nbytes != 0;
}

/* Stops the device's store in progress. No thread may read or write the port, or start to. */
void port_stop_storing(struct port *port)
{
    assert(port->storing && !port->reading && !port->writing);
    port->users++;
    connection_begin_call(port->connection);
    port->rail->kind->stop_storing(port->rail);
    connection_end_call(port->connection);
    port->users--;
    port->storing = false;
    link_received(port->link, 0, 0);
}

void port_tick(struct port *port)
{
    /* A damaged frame wakes no reader of a DMA ring. Arming the watch anew polls it. */
    port->input_armed &= !(port->rail && port->rail->kind->lossy);
    if (!port->storing)
        return;
    /* No other rail can take a stripe over from a device that stores it, and some never give up. */
    struct tbr_rail_stats stats;
    link_stats(port->link, &stats);
    if (stats.state == TBR_RAIL_SILENT)
        link_fail(port->link, ETIMEDOUT);
}

static void nudge(struct port *port)
{
    int poller = port->connection->engine->poller;
    if (port->nudge_fd < 0) {
        if ((port->nudge_fd = os_event_new()) < 0 ||
            !os_watch(poller, port->nudge_fd, token_of(port) | NUDGE_TOKEN)) {
            link_fail(port->link, errno);
            return;
        }
        os_event_signal(port->nudge_fd);
    }
    if (!port->nudged)
        os_arm(poller, port->nudge_fd, token_of(port) | NUDGE_TOKEN, OS_READABLE);
    port->nudged = true;
}

static void watch_doorbell(struct port *port, bool is_sleeping)
{
    bool falls_asleep = is_sleeping && !port->is_sleeping;
    if (is_sleeping != port->is_sleeping)
        port->rail->kind->set_sleeping(port->rail, port->is_sleeping = is_sleeping);
    /* Nobody rang for what came while we were awake. */
    if (falls_asleep && port->rail->kind->is_readable(port->rail))
        nudge(port);
    if (port->watcher && port->input_armed)
        arm_input(port, OS_NOTHING);
    else if (!port->watcher && !port->input_armed && (!port->has_reader || port->blocked))
        arm_input(port, OS_READABLE);
}

static void set_watcher(struct port *port, tbr_queue *watcher)
{
    if (watcher == port->watcher)
        return;
    if (port->watcher)
        os_unwatch(port->watcher->poller, port->rail->fd);
    bool watches = watcher && os_watch_input(watcher->poller, port->rail->fd, token_of(port));
    port->watcher = watches ? watcher : NULL;
}

/* Sees to it that a thread comes when the port has work that nobody is doing. */
void port_watch(struct port *port, bool for_output)
{
    const tbr_connection *connection = port->connection;
    bool has_doorbell = port->rail->kind->set_sleeping != NULL;
    if (is_held(port))
        return;
    set_watcher(port, connection->is_watched && !port->blocked ? connection->driver : NULL);
    bool sleeps = connection->is_watched && connection->caller_sleeps;
    bool unread = !port->has_reader && (!connection->lease_end || sleeps);
    if (has_doorbell)
        watch_doorbell(port, unread);
    else if ((unread && !port->watcher) != port->input_armed)
        arm_input(port, port->input_armed ? OS_NOTHING : OS_READABLE);
    if (unread && port->rail->holds_input)
        nudge(port);
    if (port->writing || port->output_armed || connection->polls_output)
        return;
    if (port->blocked ? has_doorbell : !for_output || !link_has_output(port->link))
        return;
    /* One thread then serves both directions, and nobody polls the rail beside it. */
    if (port->rail->kind->has_one_mutex && !port->blocked) {
        nudge(port);
        return;
    }
    port->output_armed = true;
    os_arm(connection->engine->poller, port->output_fd, token_of(port) | OUTPUT_TOKEN, OS_WRITABLE);
}

/* Takes the rail out of the pollers and the port, and returns it, still open. */
static tbr_rail *unwatch(struct port *port)
{
    int poller = port->connection->engine->poller;
    tbr_rail *rail = port->rail;
    set_watcher(port, NULL);
    os_unwatch(poller, rail->fd);
    os_unwatch(poller, port->output_fd);
    os_unwatch(poller, port->nudge_fd);
    os_close(port->output_fd);
    os_close(port->nudge_fd);
    port->rail = NULL;
    return rail;
}

/* Puts the rail into the port. Returns 0, or an errno and leaves the rail to the caller. */
int port_open(struct port *port, tbr_rail *rail, const struct tbr_rail_options *options)
{
    assert(!port->rail && !port->link && !port->users);
    tbr_connection *connection = port->connection;
    int poller = connection->engine->poller;
    port->rail = rail;
    port->input_armed = port->output_armed = port->nudged = port->is_sleeping = port->blocked =
        false;
    port->nudge_fd = -1;
    /* A doorbell need never be writable, and an event always is. */
    port->output_fd = rail->kind->set_sleeping ? os_event_new() : os_duplicate(rail->fd);
    if (port->output_fd >= 0 && os_watch(poller, rail->fd, token_of(port)) &&
        os_watch(poller, port->output_fd, token_of(port) | OUTPUT_TOKEN)) {
        struct link_traits traits = {*options, rail->kind->handicap_ns, rail->kind->lossy,
                                     rail->kind->least_row_bytes, rail->ring_frames};
        port->link = link_new(connection->session, &traits, os_now());
    }
    int error = port->link ? 0 : errno;
    if (error)
        unwatch(port);
    port->taken = !error;
    return error;
}

bool port_is_spent(const struct port *port)
{
    return port->rail && !port->users && link_is_done(port->link);
}

/* Closes the rail and only then frees the link, for which a device may store until then. */
static void close_port(struct port *port)
{
    link_fail(port->link, 0);
    tbr_rail *rail = unwatch(port);
    connection_begin_call(port->connection);
    rail->kind->close(rail);
    connection_end_call(port->connection);
    if (port->storing)
        link_received(port->link, 0, 0);
    port->storing = port->untidy = false;
    link_stats(port->link, &port->last_stats);
    link_free(port->link, os_now());
    port->link = NULL;
}

void port_do_deferred(struct port *port)
{
    const struct session *session = port->connection->session;
    if (port_is_spent(port))
        close_port(port);
    if (port->storing && session_end_status(session) && !session_finished(session) &&
        !port->reading && !port->writing)
        port_stop_storing(port);
    if (port->untidy) {
        port->untidy = false;
        connection_begin_call(port->connection);
        port->rail->kind->tidy(port->rail);
        connection_end_call(port->connection);
    }
}

/* Spins for more input, and returns whether it came: a peer that has just asked for a little will
 * probably ask again. Not for bulk on several rails, which needs the cores. */
static bool await_input(struct port *port)
{
    tbr_connection *connection = port->connection;
    bool is_bulk = connection->port_count > 1 && port->read_bytes > BULK_BYTES;
    port->read_bytes = 0;
    if (is_bulk || connection->lease_end || port->blocked)
        return false;
    uint64_t began = os_now();
    uint64_t limit = spin_limit(began, connection_spin(connection));
    if (!limit || !threads_have_spare(connection->engine))
        return false;
    connection_unlock(connection);
    bool readable;
    while (!(readable = port->rail->kind->is_readable(port->rail)) && spin_again(began, limit)) {
    }
    connection_lock(connection);
    spin_end(readable);
    return readable;
}

/* How much to read before an ack. The peer stops when its part of a DMA ring is unanswered. */
static size_t answer_bytes(const struct port *port)
{
    size_t ring_bytes = port->rail->ring_frames * 4 * KIB;
    return ring_bytes ? smaller(ring_bytes / 8, ANSWER_BYTES) : ANSWER_BYTES;
}

static void work_on(struct port *port, bool reads)
{
    tbr_connection *connection = port->connection;
    uint64_t served = link_stripes_served(port->link);
    for (unsigned round = 1;; round++) {
        bool moved = reads && port_read(port);
        connection_settle(connection, port);
        /* While whole payloads keep waiting for us, one acknowledgement serves several. */
        if (!moved || !port->unanswered || port->unanswered >= answer_bytes(port)) {
            port->unanswered = 0;
            moved |= port_write(port);
        }
        if ((reads && connection->lease_end) ||
            (round % TURN_ROUNDS == 0 && !threads_have_spare(connection->engine)))
            return;
        if (moved)
            continue;
        if (!reads || served == link_stripes_served(port->link) || !await_input(port))
            return;
        served = link_stripes_served(port->link);
    }
}

/* Silences the rail's doorbell, if it has one, after its descriptor was readable. */
void port_answer(struct port *port)
{
    if (!port->rail->kind->answer)
        return;
    port->rail->kind->answer(port->rail);
    port->rail->kind->set_sleeping(port->rail, port->is_sleeping = false);
    port->rung = true;
    port->blocked = false;
}

static void take_event(struct port *port, uint64_t token)
{
    if (token & OUTPUT_TOKEN) {
        port->output_armed = port->blocked = false;
        return;
    }
    if (token & NUDGE_TOKEN)
        port->nudged = false;
    else
        port->input_armed = false;
    port_answer(port);
}

void port_serve(uint64_t token)
{
    struct port *port = (struct port *)(uintptr_t)(token & ~(uint64_t)(OUTPUT_TOKEN | NUDGE_TOKEN));
    tbr_connection *connection = port->connection;
    connection_lock(connection);
    if (port->rail) {
        take_event(port, token);
        bool reads = !(token & OUTPUT_TOKEN) && !port->has_reader;
        port->users++;
        port->has_reader |= reads;
        work_on(port, reads);
        port->has_reader &= !reads;
        port->users--;
        connection_settle(connection, NULL);
    }
    connection_unlock(connection);
}
