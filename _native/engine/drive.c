/* Running a connection on the caller's thread, which spares a small operation two hand-overs.
 *
 * While the caller drives, it holds a lease, and input wakes no engine thread. The lease outlasts
 * the call, since the next operation usually follows at once. If the caller turns to other work
 * without handing it back, it runs out, and the engine's threads serve the peer again. */
#include "engine.h"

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

/* The connection is locked, and has just been given an operation. */
void drive_posted(tbr_connection *connection)
{
    connection->gathering = true;
    list_append_once(&connection->engine->leases, &connection->lease_node);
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
static struct port *await_input(tbr_connection *connection, uint64_t began)
{
    struct port *ports[TBR_MAX_RAILS], *readable;
    unsigned count = 0;
    for (unsigned slot = 0; slot < connection->port_count; slot++)
        if (connection->ports[slot].link && !link_is_done(connection->ports[slot].link))
            (ports[count++] = &connection->ports[slot])->users++;
    connection_unlock(connection);
    while (!(readable = find_readable(ports, count)) && !connection->engine->has_done &&
           spin_again(began)) {
    }
    connection_lock(connection);
    while (count)
        ports[--count]->users--;
    return readable;
}

static bool has_completion(const tbr_connection *connection)
{
    return !list_empty(&connection->reported) || connection->engine->has_done;
}

static void drive_until_completion(tbr_connection *connection)
{
    uint64_t began = os_now();
    if (connection->lease_end < began + LEASE / 2)
        connection->lease_end = began + LEASE;
    list_append_once(&connection->engine->leases, &connection->lease_node);
    connection_settle(connection, NULL);
    struct port *port;
    while (!has_completion(connection) && (port = await_input(connection, began))) {
        port_read(port);
        write_light(connection);
        if (has_completion(connection) || !is_light(connection) || !spin_again(began))
            break;
    }
    spin_record(&connection->caller_spins, has_completion(connection));
}

void drive_for_completion(tbr_connection *connection)
{
    connection_lock(connection);
    connection->gathering = false;
    write_light(connection);
    if (!has_completion(connection) && is_light(connection) &&
        spin_is_worthwhile(&connection->caller_spins))
        drive_until_completion(connection);
    if (!has_completion(connection) || !is_light(connection))
        connection->lease_end = 0;
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

/* Sends what was gathered on every connection, and unless `keep_leases`, stops driving them. */
void drive_hand_back(tbr_engine *engine, bool keep_leases)
{
    for (struct list *node = engine->leases.next, *next; node != &engine->leases; node = next) {
        tbr_connection *connection = CONTAINER_OF(node, tbr_connection, lease_node);
        next = node->next;
        connection_lock(connection);
        connection->gathering = false;
        write_light(connection);
        if (!keep_leases || !is_light(connection))
            connection->lease_end = 0;
        if (!connection->lease_end)
            list_remove(node);
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
}
