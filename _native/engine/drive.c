/* Running connections on the caller's thread, which spares a small operation two hand-overs.
 *
 * While the caller drives, it holds a lease, and input wakes no engine thread. The lease outlasts
 * the call, since the next operation usually follows at once. A caller that sleeps for an answer
 * keeps it too, and is woken by the rails themselves. If it turns to other work without handing the
 * lease back, that runs out, and the engine's threads serve the peer again. */
#include <poll.h>

#include "engine.h"

#define FEW_POSTS 4
#define FEW_DRIVEN 8
#define LEASE (1500 * MICROSECOND)
#define MOST_PORTS (2 * TBR_MAX_RAILS)
_Static_assert(MOST_PORTS <= 64, "a set of them is one word");

/* Above this many bytes, copying would hold up the caller's event loop. */
#define LIGHT_LOAD (320 * KIB)

/* However much bulk keeps coming, the caller must see its signals and its timeout. */
#define LONGEST_DRIVE (5 * MILLISECOND)

/* Whether the caller moves bulk itself. Several rails need the threads, to use several cores. */
static bool drives_bulk(const tbr_queue *queue, const tbr_connection *connection)
{
    return queue->drives_bulk && session_usable_links(connection->session) == 1;
}

static bool is_light(const tbr_queue *queue, const tbr_connection *connection)
{
    return connection->session &&
           (session_load(connection->session) <= LIGHT_LOAD || drives_bulk(queue, connection));
}

/* Writes small output on this thread, which saves a wake-up. Bulk is left to the engine's. */
static bool write_light(const tbr_queue *queue, tbr_connection *connection, bool is_idle)
{
    bool moved = false;
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        struct port *port = &connection->ports[slot];
        if (!port->link || !link_has_output(port->link) || !is_light(queue, connection) ||
            (connection->gathering && link_output_can_wait(port->link)))
            continue;
        /* In bulk, acknowledgements wait for other output, or for a pause in the input. */
        if (connection->polls_output && !is_idle && link_has_only_acks(port->link))
            continue;
        port->blocked &= !connection->polls_output;
        moved |= port_write(port);
    }
    return moved;
}

/* Returns false if the queue drives too many connections to take on this one. */
static bool note_driven(tbr_queue *queue, tbr_connection *connection)
{
    assert(queue->driven_count <= MOST_DRIVEN);
    if (connection->driver != queue && queue->driven_count < MOST_DRIVEN) {
        queue->driven[queue->driven_count++] = connection;
        connection->driver = queue;
        connection->is_watched = connection->polls_output = false;
    }
    return connection->driver == queue;
}

/* Extends a lease that is half over, and by more if the caller goes round many connections. */
static bool renew_lease(const tbr_queue *queue, tbr_connection *connection, uint64_t now)
{
    if (connection->lease_end >= now + LEASE / 2)
        return false;
    connection->lease_end = now + LEASE * clamp(queue->driven_count / FEW_DRIVEN, 1, 6);
    /* The timer's thread would interrupt the caller every millisecond. */
    connection->postpones_tick = queue->driven_count < FEW_DRIVEN;
    if (session_deadline(connection->session) < connection->lease_end)
        session_tick(connection->session, now);
    return true;
}

void drive_end_lease(tbr_connection *connection)
{
    connection->lease_end = 0;
    connection->is_watched = connection->polls_output = false;
    replies_stop_waiting(connection, true);
}

/* ---- Posting ---- */

/* Sends what was just posted to the locked connection. Unless it `speaks`, that was receives. */
void drive_posted(tbr_queue *queue, tbr_connection *connection, bool gathers, bool speaks,
                  uint64_t now)
{
    if (speaks)
        replies_note_post(connection, now);
    connection->gathering = gathers && note_driven(queue, connection);
    if (drives_bulk(queue, connection) && note_driven(queue, connection)) {
        renew_lease(queue, connection, now);
        connection->polls_output = true;
    }
    /* A caller that posts and posts would only fight a woken thread for the lock. So it takes the
     * lease, and keeps it by reading for the peer now and then. */
    bool wants_lease = connection->gathering && ++queue->posts_since_poll > FEW_POSTS;
    if ((connection->lease_end || wants_lease) && is_light(queue, connection) &&
        renew_lease(queue, connection, now))
        for (unsigned slot = 0; slot < connection->port_count; slot++)
            port_read(&connection->ports[slot]);
    write_light(queue, connection, false);
    connection_settle(connection, NULL);
}

/* ---- Waiting ---- */

static bool has_completion(const tbr_queue *queue, const tbr_connection *connection)
{
    const struct op *op = LIST_FIRST(&connection->reported, struct op, report_node);
    return (op && op->queue == queue) || queue->has_done;
}

/* Returns whether any bytes moved. */
static bool serve(tbr_queue *queue, struct port *port, bool reads, bool may_acknowledge)
{
    tbr_connection *connection = port->connection;
    uint64_t landed = session_messages_landed(connection->session);
    bool moved = reads && port_read(port);
    if (session_messages_landed(connection->session) != landed && connection->lease_end &&
        has_completion(queue, connection))
        replies_note_message(connection);
    return write_light(queue, connection, may_acknowledge) || moved;
}

/* The ports that one wait looks at. They stay open meanwhile. */
struct port_set {
    struct port *ports[MOST_PORTS];
    bool has_output[MOST_PORTS];
    unsigned count;
    uint64_t began, limit; /* of the spin, which begins anew when bulk has moved */
    bool spins;            /* and does not only look once */
    bool has_bulk;
};

static bool awaits_room(const struct port *port)
{
    return port->connection->polls_output && link_has_output(port->link);
}

static void enlist(tbr_queue *queue, tbr_connection *connection, struct port_set *set)
{
    connection->gathering = connection->caller_sleeps = false;
    if (!has_completion(queue, connection))
        replies_stop_waiting(connection, false);
    write_light(queue, connection, false);
    if (!is_light(queue, connection) || set->count + connection->port_count > MOST_PORTS) {
        drive_end_lease(connection);
        return;
    }
    if (has_completion(queue, connection) || !note_driven(queue, connection))
        return;
    if (set->spins && !set->count)
        set->limit = spin_limit(set->began, larger(set->limit, connection_spin(connection)));
    renew_lease(queue, connection, set->began);
    connection->polls_output = drives_bulk(queue, connection);
    set->has_bulk |= connection->polls_output;
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        struct port *port = &connection->ports[slot];
        if (port->link && !link_is_done(port->link)) {
            port->users++;
            set->has_output[set->count] = awaits_room(port);
            set->ports[set->count++] = port;
        }
    }
}

/* A bit for each port that is worth a read. All sockets are asked in one system call, and a lone
 * one is not asked, since reading it costs no more. */
static uint64_t find_readable(const struct port_set *set)
{
    if (set->count == 1 && set->ports[0]->rail->kind->is_socket && !set->has_bulk)
        return 1;
    struct pollfd sockets[MOST_PORTS];
    uint64_t readable = 0;
    bool has_socket = false;
    for (unsigned at = 0; at < set->count; at++) {
        tbr_rail *rail = set->ports[at]->rail;
        sockets[at] = (struct pollfd){rail->kind->is_socket ? rail->fd : -1, POLLIN, 0};
        has_socket |= rail->kind->is_socket;
        if (!rail->kind->is_socket)
            readable |= (uint64_t)rail->kind->is_readable(rail) << at;
    }
    if (has_socket && poll(sockets, set->count, 0) > 0)
        for (unsigned at = 0; at < set->count; at++)
            readable |= (uint64_t)(sockets[at].revents != 0) << at;
    return readable;
}

/* Returns false if the wait is over, though nothing has completed. */
static bool look_round(tbr_queue *queue, struct port_set *set)
{
    bool goes_on = true;
    uint64_t readable = find_readable(set);
    for (unsigned at = 0; at < set->count; at++) {
        struct port *port = set->ports[at];
        bool is_readable = readable >> at & 1;
        if (!is_readable && !set->has_output[at])
            continue;
        tbr_connection *connection = port->connection;
        connection_lock(connection);
        if (serve(queue, port, is_readable, !is_readable && set->spins) &&
            connection->polls_output && set->spins)
            renew_lease(queue, connection, set->began = os_now());
        set->has_output[at] = awaits_room(port);
        goes_on &= is_light(queue, connection) && !link_is_done(port->link);
        connection_unlock(connection);
    }
    return goes_on;
}

static void dismiss(tbr_queue *queue, tbr_connection *connection, bool has_spun, bool comes_back)
{
    bool may_keep = is_light(queue, connection) && connection->driver == queue;
    if (!may_keep) {
        drive_end_lease(connection);
    } else if (queue->has_done || comes_back) {
        connection->is_watched &= !(has_spun || comes_back);
    } else {
        connection->is_watched = connection->caller_sleeps = true;
        connection->polls_output = false;
    }
    if (!connection->polls_output)
        write_light(queue, connection, true);
}

/* Runs the connections until something completes, for `spin_ns` at most. With 0 it is one
 * look, since the caller comes back at once. */
void drive(tbr_queue *queue, tbr_connection *const *connections, unsigned count, uint64_t spin_ns)
{
    struct port_set set;
    set.count = 0;
    set.spins = spin_ns;
    set.has_bulk = false;
    uint64_t end = (set.began = os_now()) + LONGEST_DRIVE;
    set.limit = spin_ns;
    for (unsigned at = 0; at < count; at++) {
        connection_lock(connections[at]);
        enlist(queue, connections[at], &set);
        connection_settle(connections[at], NULL);
        connection_unlock(connections[at]);
    }
    while (set.count && look_round(queue, &set) && !queue->has_done && set.limit &&
           set.began < end && spin_again(set.began, set.limit)) {
    }
    if (set.count && set.limit)
        spin_end(queue->has_done);
    for (unsigned at = 0; at < set.count;) {
        tbr_connection *connection = set.ports[at]->connection;
        connection_lock(connection);
        while (at < set.count && set.ports[at]->connection == connection)
            set.ports[at++]->users--;
        dismiss(queue, connection, set.limit, !spin_ns);
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
}

/* Serves a port on which the queue's poller has found input. */
void drive_woken(tbr_queue *queue, struct port *port)
{
    tbr_connection *connection = port->connection;
    connection_lock(connection);
    if (port->watcher == queue) {
        port->users++;
        port_answer(port);
        serve(queue, port, true, true);
        port->users--;
        connection->caller_sleeps = !has_completion(queue, connection);
        if (!is_light(queue, connection))
            drive_end_lease(connection);
        connection_settle(connection, NULL);
    }
    connection_unlock(connection);
}

/* Leaves remaining output to the threads. The leases stay, since more bulk usually follows. */
void drive_end_bulk(tbr_queue *queue)
{
    for (unsigned at = 0; at < queue->driven_count; at++) {
        tbr_connection *connection = queue->driven[at];
        connection_lock(connection);
        replies_stop_waiting(connection, false);
        write_light(queue, connection, true);
        connection->polls_output &= connection->driver != queue;
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
}

/* Sends what was gathered on every connection, and stops driving those that it does not keep. */
void drive_hand_back(tbr_queue *queue, enum keeping keeping)
{
    unsigned kept = 0;
    for (unsigned at = 0; at < queue->driven_count; at++) {
        tbr_connection *connection = queue->driven[at];
        connection_lock(connection);
        connection->gathering = false;
        bool keeps = keeping == KEEP_ALL || (keeping == KEEP_WATCHED && connection->is_watched &&
                                             connection->caller_sleeps);
        if (!keeps || !is_light(queue, connection)) {
            connection->postpones_tick = queue->driven_count < FEW_DRIVEN;
            replies_stop_waiting(connection, false);
            drive_end_lease(connection);
        }
        write_light(queue, connection, false);
        if (connection->driver == queue && connection->lease_end)
            queue->driven[kept++] = connection;
        else if (connection->driver == queue)
            connection->driver = NULL;
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
    queue->driven_count = kept;
}
