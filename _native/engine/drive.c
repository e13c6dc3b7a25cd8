/* Running a connection on the caller's thread, which spares a small operation two hand-overs.
 *
 * While the caller drives, it holds a lease, and input wakes no engine thread. The lease outlasts
 * the call, since the next operation usually follows at once. If the caller turns to other work
 * without handing it back, it runs out, and the engine's threads serve the peer again. */
#include "engine.h"

#define FEW_POSTS 4
#define MOMENT (2 * MICROSECOND)
#define LEASE (1500 * MICROSECOND)

/* Above this many bytes, copying would hold up the caller's event loop. */
#define LIGHT_LOAD (320 * KIB)

static bool is_light(const tbr_connection *connection)
{
    return connection->session && session_load(connection->session) <= LIGHT_LOAD;
}

/* Bulk is left to the engine's threads, but a small stripe need not wait for one to wake. */
static void write_light(tbr_connection *connection)
{
    for (unsigned slot = 0; slot < connection->port_count; slot++) {
        struct port *port = &connection->ports[slot];
        if (port->link && link_has_output(port->link) && is_light(connection) &&
            !(connection->gathering && link_output_can_wait(port->link)))
            port_write(port);
    }
}

/* Returns false if the queue drives too many connections to take on this one. */
static bool note_driven(tbr_queue *queue, tbr_connection *connection)
{
    assert(queue->driven_count <= MOST_DRIVEN);
    if (connection->driver != queue && queue->driven_count < MOST_DRIVEN) {
        queue->driven[queue->driven_count++] = connection;
        connection->driver = queue;
    }
    return connection->driver == queue;
}

/* A caller that goes round many connections takes longer to come back to each. */
static bool renew_lease(const tbr_queue *queue, tbr_connection *connection, uint64_t now)
{
    if (connection->lease_end >= now + LEASE / 2)
        return false;
    connection->lease_end = now + LEASE * clamp(queue->driven_count / 8, 1, 6);
    return true;
}

/* The connection is locked, and has just been given an operation. */
void drive_posted(tbr_queue *queue, tbr_connection *connection, bool gathers, uint64_t now)
{
    connection->gathering = gathers && note_driven(queue, connection);
    /* A caller that posts and posts would only fight a woken thread for the lock. So it takes the
     * lease, and keeps it by reading for the peer now and then. */
    bool wants_lease = connection->gathering && ++queue->posts_since_poll > FEW_POSTS;
    if ((connection->lease_end || wants_lease) && is_light(connection) &&
        renew_lease(queue, connection, now))
        for (unsigned slot = 0; slot < connection->port_count; slot++)
            port_read(&connection->ports[slot]);
    write_light(connection);
    connection_settle(connection, NULL);
}

static struct port *find_readable(struct port **ports, unsigned count)
{
    for (unsigned at = 0; at < count; at++)
        if (ports[at]->rail->kind->is_readable(ports[at]->rail))
            return ports[at];
    return NULL;
}

/* Returns the port that has input, or NULL if time ran out or something else completed. */
static struct port *await_input(tbr_queue *queue, tbr_connection *connection, uint64_t began,
                                uint64_t spin_limit)
{
    struct port *ports[TBR_MAX_RAILS], *readable;
    unsigned count = 0;
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        if (connection->ports[slot].link && !link_is_done(connection->ports[slot].link))
            (ports[count++] = &connection->ports[slot])->users++;
    connection_unlock(connection);
    while (!(readable = find_readable(ports, count)) && !queue->has_done &&
           spin_again(began, spin_limit)) {
    }
    connection_lock(connection);
    while (count)
        ports[--count]->users--;
    return readable;
}

static bool has_completion(const tbr_queue *queue, const tbr_connection *connection)
{
    const struct op *op = LIST_FIRST(&connection->reported, struct op, report_node);
    return (op && op->queue == queue) || queue->has_done;
}

static void drive_until_completion(tbr_queue *queue, tbr_connection *connection,
                                   uint64_t spin_limit)
{
    uint64_t began = os_now();
    renew_lease(queue, connection, began);
    connection_settle(connection, NULL);
    struct port *port;
    while (!has_completion(queue, connection) &&
           (port = await_input(queue, connection, began, spin_limit))) {
        port_read(port);
        write_light(connection);
        if (has_completion(queue, connection) || !is_light(connection) ||
            !spin_again(began, spin_limit))
            break;
    }
}

void drive_for_completion(tbr_queue *queue, tbr_connection *connection, uint64_t spin_limit)
{
    connection_lock(connection);
    connection->gathering = false;
    write_light(connection);
    if (!has_completion(queue, connection) && is_light(connection) &&
        note_driven(queue, connection) && spin_is_worthwhile(&connection->caller_spins)) {
        drive_until_completion(queue, connection, spin_limit);
        spin_record(&connection->caller_spins, has_completion(queue, connection));
    }
    if (!has_completion(queue, connection) || !is_light(connection))
        connection->lease_end = 0;
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

/* The lease stays though nothing completes, since the caller comes back at once. */
void drive_a_moment(tbr_queue *queue, tbr_connection *connection)
{
    connection_lock(connection);
    connection->gathering = false;
    write_light(connection);
    if (is_light(connection) && note_driven(queue, connection))
        drive_until_completion(queue, connection, MOMENT);
    if (!is_light(connection))
        connection->lease_end = 0;
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

/* Sends what was gathered on every connection, and unless `keep_leases`, stops driving them. */
void drive_hand_back(tbr_queue *queue, bool keep_leases)
{
    unsigned kept = 0;
    for (unsigned at = 0; at < queue->driven_count; at++) {
        tbr_connection *connection = queue->driven[at];
        connection_lock(connection);
        connection->gathering = false;
        write_light(connection);
        if (!keep_leases || !is_light(connection))
            connection->lease_end = 0;
        if (connection->driver == queue && connection->lease_end)
            queue->driven[kept++] = connection;
        else if (connection->driver == queue)
            connection->driver = NULL;
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
    queue->driven_count = kept;
}
