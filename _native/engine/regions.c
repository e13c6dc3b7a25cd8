/* The memory that an engine exposes, by key. */
#include <stdlib.h>

#include "engine.h"

struct exposed {
    struct region region;
    tbr_connection *only;
    uint64_t generation; /* connections are reused */
};

/* A key with this bit is a name's, and may lead each connection to a region of its own. That one is
 * registered for the connection alone, under the key xor the connection's tag. */
#define NAME_BIT (UINT64_C(1) << 63)

static const struct exposed *find_twin(const tbr_connection *connection, uint64_t key)
{
    return key & NAME_BIT ? table_find(&connection->engine->regions, key ^ connection->tag) : NULL;
}

const struct region *regions_find(void *context, uint64_t key)
{
    const tbr_connection *connection = context;
    tbr_engine *engine = connection->engine;
    os_lock(&engine->regions_lock);
    const struct exposed *exposed = find_twin(connection, key);
    if (!exposed || exposed->only != connection)
        exposed = table_find(&engine->regions, key);
    bool granted = exposed && (!exposed->only || (exposed->only == connection &&
                                                  exposed->generation == connection->generation));
    pthread_mutex_unlock(&engine->regions_lock);
    return granted ? &exposed->region : NULL;
}

/* Takes or releases a lock chosen by address, since memory may be registered for each peer. */
void regions_guard(void *connection, const void *address, bool held)
{
    tbr_engine *engine = ((tbr_connection *)connection)->engine;
    pthread_mutex_t *guard = &engine->guards[(uintptr_t)address / GUARD_BYTES % GUARDS];
    if (held)
        os_lock(guard);
    else
        pthread_mutex_unlock(guard);
}

static void free_parts(struct region *region)
{
    while (region->part_count)
        free(region->parts[--region->part_count]);
    free(region->parts);
}

/* Enters the region into the table. It takes the region's parts, also on failure. */
static int expose(tbr_engine *engine, struct region region, tbr_connection *only)
{
    struct exposed *exposed = malloc(sizeof *exposed);
    int status = TBR_NO_MEMORY;
    bool hides_another = false;
    if (exposed) {
        *exposed = (struct exposed){region, only, only ? only->generation : 0};
        os_lock(&engine->regions_lock);
        status = table_find(&engine->regions, region.key)              ? TBR_INVALID
                 : table_insert(&engine->regions, region.key, exposed) ? TBR_OK
                                                                       : TBR_NO_MEMORY;
        hides_another = only && find_twin(only, region.key);
        pthread_mutex_unlock(&engine->regions_lock);
    }
    if (hides_another) {
        connection_lock(only);
        if (only->session)
            session_forget_lookup(only->session);
        connection_unlock(only);
    }
    if (status) {
        free_parts(&region);
        free(exposed);
    }
    return status;
}

int tbr_register(tbr_engine *engine, uint64_t key, void *memory, uint64_t nbytes, uint64_t origin,
                 unsigned rights, tbr_connection *only)
{
    return expose(engine, (struct region){key, memory, nbytes, origin, rights, NULL, 0}, only);
}

static void take_back(tbr_connection *connection, const struct region *region)
{
    session_forget_region(connection->session, region);
    if (region->memory && connection_lends(connection))
        connection_recall(connection, region->memory, region->nbytes);
    connection_forget(connection, region);
}

/* Whether the rails must stop before the region goes. Always stopping them would slow the verbs
 * device, which unregisters after each large send. */
static bool is_in_use(const tbr_connection *connection, const struct region *region, size_t first,
                      size_t end)
{
    const struct session *session = connection->session;
    bool is_used =
        session && (connection_lends(connection) || session_is_moving_region(session, region));
    for (size_t at = first; session && !is_used && at < end; at++)
        is_used = session_is_moving_region(session, region->parts[at]);
    return is_used;
}

/* Frees what has left the table, with its parts from `first` to `end`, once nobody uses them. */
static void retire(tbr_engine *engine, struct exposed *exposed, size_t first, size_t end)
{
    struct region *region = &exposed->region;
    for (tbr_connection *connection = engine->newest; connection; connection = connection->older) {
        if (exposed->only && exposed->only != connection)
            continue;
        connection_lock(connection);
        if (is_in_use(connection, region, first, end))
            connection_quiesce(connection);
        if (connection->session) {
            take_back(connection, region);
            for (size_t at = first; at < end; at++)
                take_back(connection, region->parts[at]);
        }
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
    while (first < end)
        free(region->parts[first++]);
    free(region->parts);
    free(exposed);
}

void tbr_unregister(tbr_engine *engine, uint64_t key)
{
    os_lock(&engine->regions_lock);
    struct exposed *exposed = table_remove(&engine->regions, key);
    pthread_mutex_unlock(&engine->regions_lock);
    if (exposed)
        retire(engine, exposed, 0, exposed->region.part_count);
}

void regions_free(void *exposed)
{
    free_parts(exposed);
    free(exposed);
}

/* ---- Parts. Sessions read their list with no lock of ours, so a change makes a new one. ---- */

static bool add_part(struct region *whole, uint8_t *memory, uint64_t low, uint64_t high)
{
    struct region *part = malloc(sizeof *part);
    if (part) {
        *part = (struct region){.memory = memory, .nbytes = high - low, .origin = low};
        whole->parts[whole->part_count++] = part;
    }
    return part;
}

int tbr_register_runs(tbr_engine *engine, uint64_t key, const struct tbr_run *runs, uint64_t count,
                      unsigned rights, tbr_connection *only)
{
    struct region whole = {.key = key, .rights = rights | TBR_IN_PARTS};
    bool fits = (whole.parts = malloc((count + 1) * sizeof *whole.parts));
    for (uint64_t at = 0; fits && at < count; whole.nbytes = runs[at++].end)
        fits = add_part(&whole, runs[at].memory, whole.nbytes, runs[at].end);
    if (fits)
        return expose(engine, whole, only);
    free_parts(&whole);
    return TBR_NO_MEMORY;
}

/* Replaces the parts from `first` to `end` by the memory, and by what is left of them beside it. */
static bool splice(struct region *whole, const struct region *old, size_t first, size_t end,
                   uint8_t *memory, uint64_t low, uint64_t high)
{
    if (!(whole->parts = malloc((old->part_count + 2) * sizeof *whole->parts)))
        return false;
    for (whole->part_count = 0; whole->part_count < first; whole->part_count++)
        whole->parts[whole->part_count] = old->parts[whole->part_count];
    const struct region *left = first < end ? old->parts[first] : NULL;
    const struct region *right = first < end ? old->parts[end - 1] : NULL;
    uint64_t right_end = right ? right->origin + right->nbytes : 0;
    bool fits =
        (!left || left->origin >= low || add_part(whole, left->memory, left->origin, low)) &&
        (!memory || add_part(whole, memory, low, high)) &&
        (right_end <= high ||
         add_part(whole, right->memory + (high - right->origin), high, right_end));
    while (fits && end < old->part_count)
        whole->parts[whole->part_count++] = old->parts[end++];
    while (!fits && whole->part_count > first)
        free(whole->parts[--whole->part_count]);
    if (!fits)
        free(whole->parts);
    return fits;
}

int tbr_map(tbr_engine *engine, uint64_t key, uint64_t offset, uint64_t nbytes, void *memory)
{
    os_lock(&engine->regions_lock);
    struct exposed *old = table_find(&engine->regions, key);
    pthread_mutex_unlock(&engine->regions_lock);
    if (!old || !(old->region.rights & TBR_IN_PARTS) || offset > old->region.nbytes ||
        nbytes > old->region.nbytes - offset)
        return TBR_INVALID;
    if (!nbytes)
        return TBR_OK;
    uint64_t low = old->region.origin + offset, high = low + nbytes;
    size_t first = parts_before(&old->region, low), end = first;
    while (end < old->region.part_count && old->region.parts[end]->origin < high)
        end++;
    struct exposed *exposed = malloc(sizeof *exposed);
    if (exposed)
        *exposed = *old;
    if (!exposed || !splice(&exposed->region, &old->region, first, end, memory, low, high)) {
        free(exposed);
        return TBR_NO_MEMORY;
    }
    os_lock(&engine->regions_lock);
    table_replace(&engine->regions, key, exposed);
    pthread_mutex_unlock(&engine->regions_lock);
    retire(engine, old, first, end);
    return TBR_OK;
}

/* ---- Gates ---- */

int tbr_gate_open(tbr_connection *connection, uint32_t gate, uint32_t domain, unsigned rights)
{
    connection_lock(connection);
    bool opened = session_open_gate(connection->session, gate, domain, rights);
    connection_unlock(connection);
    return opened ? TBR_OK : TBR_NO_MEMORY;
}

bool tbr_gate_is_open(tbr_connection *connection, uint32_t gate)
{
    connection_lock(connection);
    bool is_open = session_gate_is_open(connection->session, gate);
    connection_unlock(connection);
    return is_open;
}

void tbr_gate_remove(tbr_connection *connection, uint32_t gate)
{
    connection_lock(connection);
    connection_stop_moving(connection);
    session_remove_gate(connection->session, gate);
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

int tbr_store_for_peer(tbr_connection *connection, uint64_t key, uint64_t offset, const void *bytes,
                       uint64_t nbytes)
{
    connection_lock(connection);
    int status = session_store(connection->session, key, offset, bytes, nbytes);
    connection_unlock(connection);
    return status;
}
