/* A connection: a session, its lock and its ports. */
#include <errno.h>
#include <stdlib.h>

#include "engine.h"
#include "util/faults.h"

#define LONGEST_WAIT_WORTH_A_SPIN (300 * MICROSECOND)

_Static_assert(TBR_MAX_RAILS <= 32, "a set of ports is one word");

void connection_lock(tbr_connection *connection)
{
    os_lock(&connection->lock);
}

void connection_begin_call(tbr_connection *connection)
{
    connection->busy++;
    pthread_mutex_unlock(&connection->lock);
}

void connection_end_call(tbr_connection *connection)
{
    connection_lock(connection);
    assert(connection->busy);
    if (--connection->busy == 0 && connection->pausing)
        pthread_cond_broadcast(&connection->calm);
}

/* Runs the ports' deferred calls, and only then publishes completions, which give memory back. */
static void do_deferred(tbr_connection *connection)
{
    struct list reported;
    list_init(&reported);
    list_splice(&reported, &connection->reported);
    uint32_t deferred = connection->deferred;
    connection->deferred = 0;
    connection->is_doing_deferred = true;
    connection->busy++;
    for (; deferred; deferred &= deferred - 1)
        port_do_deferred(&connection->ports[__builtin_ctz(deferred)]);
    if (--connection->busy == 0 && connection->pausing)
        pthread_cond_broadcast(&connection->calm);
    connection->is_doing_deferred = false;
    if (!list_empty(&reported))
        queue_wake_caller(queue_publish(&reported));
    connection_settle(connection, NULL);
}

void connection_unlock(tbr_connection *connection)
{
    while (connection->deferred && !connection->is_doing_deferred)
        do_deferred(connection);
    bool publishes = !connection->is_doing_deferred && !list_empty(&connection->reported);
    tbr_queue *queue = publishes ? queue_publish(&connection->reported) : NULL;
    pthread_mutex_unlock(&connection->lock);
    if (queue)
        queue_wake_caller(queue);
}

static uint32_t storing_ports(const tbr_connection *connection)
{
    uint32_t ports = 0;
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        ports |= (uint32_t)connection->ports[slot].storing << slot;
    return ports;
}

/* Waits until no thread or device reads or writes. None starts while the caller holds the lock. */
void connection_quiesce(tbr_connection *connection)
{
    connection->pausing++;
    for (uint32_t storing = 0; connection->busy || (storing = storing_ports(connection));) {
        if (connection->busy)
            pthread_cond_wait(&connection->calm, &connection->lock);
        else
            port_stop_storing(&connection->ports[__builtin_ctz(storing)]);
    }
    connection->pausing--;
    pthread_cond_broadcast(&connection->calm);
}

/* Outlasts a short round trip, since thunderbolt-net holds interrupts back for 128 us. */
uint64_t connection_spin(const tbr_connection *connection)
{
    uint64_t needed = session_round_trip(connection->session) * 3 / 2;
    return needed > SHORT_SPIN && needed <= LONGEST_WAIT_WORTH_A_SPIN ? needed : SHORT_SPIN;
}

void connection_forget(tbr_connection *connection, const void *owner)
{
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        struct port *port = &connection->ports[slot];
        if (port->rail && port->rail->kind->forget && port->rail->kind->forget(port->rail, owner)) {
            port->untidy = true;
            connection->deferred |= 1u << slot;
        }
    }
}

bool connection_lends(const tbr_connection *connection)
{
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        const tbr_rail *rail = connection->ports[slot].rail;
        if (rail && (rail->kind->recall || rail->kind->forget))
            return true;
    }
    return false;
}

/* Makes the peer stop pulling from this range. The connection must be quiet (see core.h). */
void connection_recall(tbr_connection *connection, const void *memory, size_t nbytes)
{
    assert(!connection->busy);
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        tbr_rail *rail = connection->ports[slot].rail;
        if (rail && rail->kind->recall)
            rail->kind->recall(rail, memory, nbytes);
    }
}

/* Stops all I/O, so that any memory may be taken back. Others' loans go too, and are sent again. */
void connection_stop_moving(tbr_connection *connection)
{
    connection_quiesce(connection);
    connection_recall(connection, NULL, SIZE_MAX);
}

static void finish_if_failed(tbr_connection *connection)
{
    struct session *session = connection->session;
    if (!session_end_status(session) || session_finished(session) || connection->busy)
        return;
    uint32_t storing = storing_ports(connection);
    connection->deferred |= storing;
    if (!storing) {
        connection_recall(connection, NULL, SIZE_MAX);
        session_finish(session, os_now());
    }
}

/* Returns whether any port is still open. */
static bool note_spent_ports(tbr_connection *connection)
{
    bool any_open = false;
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        connection->deferred |= (uint32_t)port_is_spent(&connection->ports[slot]) << slot;
        any_open |= connection->ports[slot].link != NULL;
    }
    return any_open;
}

static void retire(tbr_connection *connection)
{
    assert(!connection->busy && connection->released);
    session_free(connection->session);
    connection->session = NULL;
    connection->deadline = NEVER;
    connection->in_use = false;
}

static void schedule_tick(tbr_connection *connection)
{
    uint64_t deadline = session_deadline(connection->session);
    if (connection->lease_end)
        deadline = smaller(deadline, connection->lease_end);
    uint64_t before = atomic_load_explicit(&connection->deadline, memory_order_relaxed);
    if (deadline != before) {
        connection->deadline = deadline;
        if (connection->postpones_tick && before < deadline &&
            before == connection->engine->next_tick)
            threads_postpone_tick(connection->engine);
        else
            threads_schedule_tick(connection->engine, deadline);
    }
    connection->postpones_tick = false;
}

void connection_settle(tbr_connection *connection, const struct port *serving)
{
    assert(pthread_mutex_trylock(&connection->lock) == EBUSY);
    if (!connection->session)
        return;
    finish_if_failed(connection);
    bool any_open = note_spent_ports(connection);
    bool has_deferred = connection->deferred || connection->is_doing_deferred;
    if (connection->released && !any_open && !has_deferred &&
        session_finished(connection->session)) {
        retire(connection);
        return;
    }
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        struct port *port = &connection->ports[slot];
        if (port->link && !link_is_done(port->link))
            port_watch(port, port != serving &&
                                 !(connection->gathering && link_output_can_wait(port->link)));
    }
    if (!has_deferred && session_take_event(connection->session) && !connection->released)
        queue_publish_event(connection);
    schedule_tick(connection);
}

static void settle_and_unlock(tbr_connection *connection)
{
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

void connection_tick(tbr_connection *connection, uint64_t now)
{
    connection_lock(connection);
    if (connection->lease_end <= now + TICK_SLACK)
        drive_end_lease(connection);
    connection->gathering &= connection->lease_end != 0;
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        port_tick(&connection->ports[slot]);
    if (connection->session && session_deadline(connection->session) <= now + TICK_SLACK)
        session_tick(connection->session, now);
    settle_and_unlock(connection);
}

static void collect_report(void *connection, struct op *op)
{
    assert(op->reported && op->queue);
    if (op->request.nbytes > TBR_MIN_STRIPE)
        connection_forget(connection, op);
    list_append(&((tbr_connection *)connection)->reported, &op->report_node);
}

static tbr_connection *find_unused(tbr_queue *home)
{
    tbr_engine *engine = home->engine;
    tbr_connection *connection = engine->newest;
    while (connection && (connection->in_use || connection->home != home))
        connection = connection->older;
    if (connection || !(connection = calloc(1, sizeof *connection)))
        return connection;
    connection->engine = engine;
    connection->home = home;
    connection->older = engine->newest;
    connection->deadline = NEVER;
    pthread_mutex_init(&connection->lock, NULL);
    pthread_cond_init(&connection->calm, NULL);
    list_init(&connection->reported);
    list_init(&connection->event_node);
    for (unsigned slot = 0; slot < TBR_MAX_RAILS; slot++)
        connection->ports[slot].connection = connection;
    engine->newest = connection;
    return connection;
}

tbr_connection *tbr_connection_new(tbr_queue *queue, uint64_t tag, uint64_t timeout_ns)
{
    tbr_connection *connection = find_unused(queue);
    if (!connection)
        return NULL;
    struct session_host host = {connection, regions_find, collect_report, regions_guard};
    faults_install();
    struct session *session = session_new(&host, timeout_ns, os_random(), os_now());
    if (!session)
        return NULL;
    connection_lock(connection);
    connection->session = session;
    connection->tag = tag;
    connection->generation++;
    connection->in_use = true;
    connection->released = connection->gathering = false;
    drive_end_lease(connection);
    connection->replies_needed = 1;
    while (connection->port_count)
        connection->ports[--connection->port_count].taken = false;
    settle_and_unlock(connection);
    return connection;
}

void tbr_connection_close(tbr_connection *connection)
{
    connection_lock(connection);
    session_close(connection->session, os_now());
    connection->gathering = false;
    settle_and_unlock(connection);
}

void tbr_resume(tbr_connection *connection, uint32_t channel)
{
    connection_lock(connection);
    session_resume(connection->session, channel, os_now());
    settle_and_unlock(connection);
}

static void abort_locked(tbr_connection *connection, int status)
{
    session_fail(connection->session, status);
    connection_quiesce(connection);
    finish_if_failed(connection);
    drive_end_lease(connection);
    connection->gathering = false;
    /* The process may be about to exit, so the goodbyes leave now. */
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        port_write(&connection->ports[slot]);
}

void tbr_connection_abort(tbr_connection *connection, int status)
{
    connection_lock(connection);
    abort_locked(connection, status);
    settle_and_unlock(connection);
}

void tbr_connection_free(tbr_connection *connection)
{
    connection_lock(connection);
    assert(connection->in_use && !connection->released);
    abort_locked(connection, TBR_ABORTED);
    connection->released = true;
    settle_and_unlock(connection);
}

void connection_end_now(tbr_connection *connection)
{
    connection_lock(connection);
    if (connection->session)
        abort_locked(connection, TBR_ABORTED);
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        if (connection->ports[slot].link)
            link_fail(connection->ports[slot].link, 0);
    connection->released = true;
    settle_and_unlock(connection);
}

void tbr_connection_state(tbr_connection *connection, struct tbr_connection_state *state)
{
    connection_lock(connection);
    struct session *session = connection->session;
    *state = (struct tbr_connection_state){
        .status = session_finished(session) ? session_end_status(session) : TBR_OK,
        .messages_waiting = session_messages_waiting(session),
    };
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        state->open_rails += connection->ports[slot].link != NULL;
    connection_unlock(connection);
}

/* ---- Rails ---- */

static int local_peer(tbr_connection *connection)
{
    int pid = 0;
    connection_lock(connection);
    for (unsigned slot = 0; !pid && slot < connection->port_count; slot++)
        pid = connection->ports[slot].rail ? connection->ports[slot].rail->peer_pid : 0;
    connection_unlock(connection);
    return pid;
}

bool tbr_connection_is_local(tbr_connection *connection)
{
    return local_peer(connection) > 0;
}

const void *tbr_map_peer_memory(tbr_connection *connection, int fd, uint64_t inode,
                                uint64_t *nbytes)
{
    int pid = local_peer(connection);
    return pid > 0 ? os_map_peer_memory(pid, fd, inode, nbytes) : NULL;
}

void tbr_rail_close(tbr_rail *rail)
{
    rail->kind->close(rail);
}

int tbr_rail_attach(tbr_connection *connection, tbr_rail *rail,
                    const struct tbr_rail_options *options)
{
    connection_lock(connection);
    unsigned slot = 0;
    while (slot < TBR_MAX_RAILS && (connection->ports[slot].taken || connection->ports[slot].link))
        slot++;
    int error = session_end_status(connection->session) ? ENOTCONN
                : slot == TBR_MAX_RAILS                 ? EMLINK
                                                        : 0;
    if (!error) {
        connection->port_count = (unsigned)larger(connection->port_count, slot + 1);
        error = port_open(&connection->ports[slot], rail, options);
    }
    settle_and_unlock(connection);
    if (error)
        tbr_rail_close(rail);
    return error ? -error : (int)slot;
}

void tbr_rail_plan(tbr_connection *connection, int slot, uint64_t stripe_bytes,
                   uint64_t window_bytes)
{
    connection_lock(connection);
    if (connection->ports[slot].link)
        link_plan(connection->ports[slot].link, stripe_bytes, window_bytes);
    settle_and_unlock(connection);
}

void tbr_rail_stats(tbr_connection *connection, int slot, struct tbr_rail_stats *stats)
{
    connection_lock(connection);
    if (connection->ports[slot].link)
        link_stats(connection->ports[slot].link, stats);
    else
        *stats = connection->ports[slot].last_stats;
    connection_unlock(connection);
}

void tbr_rail_detach(tbr_connection *connection, int slot, bool farewell)
{
    connection_lock(connection);
    struct port *port = &connection->ports[slot];
    port->taken = false;
    if (port->link && farewell)
        link_leave(port->link, os_now());
    else if (port->link)
        link_fail(port->link, 0);
    settle_and_unlock(connection);
}
