/* The memory that an engine exposes, by key. */
#include <stdlib.h>

#include "engine.h"

struct exposed {
    struct region region;
    const tbr_connection *only;
    uint64_t generation; /* connections are reused */
};

const struct region *regions_find(void *context, uint64_t key)
{
    const tbr_connection *connection = context;
    tbr_engine *engine = connection->engine;
    os_lock(&engine->regions_lock);
    const struct exposed *exposed = table_find(&engine->regions, key);
    bool granted = exposed && (!exposed->only || (exposed->only == connection &&
                                                  exposed->generation == connection->generation));
    pthread_mutex_unlock(&engine->regions_lock);
    return granted ? &exposed->region : NULL;
}

/* By address, since the same memory may be registered for each peer. */
void regions_guard(void *connection, const void *address, bool held)
{
    tbr_engine *engine = ((tbr_connection *)connection)->engine;
    pthread_mutex_t *guard = &engine->guards[(uintptr_t)address / GUARD_BYTES % GUARDS];
    if (held)
        os_lock(guard);
    else
        pthread_mutex_unlock(guard);
}

int tbr_register(tbr_engine *engine, uint64_t key, void *memory, uint64_t nbytes, uint64_t origin,
                 unsigned rights, tbr_connection *only)
{
    struct exposed *exposed = malloc(sizeof *exposed);
    if (!exposed)
        return TBR_NO_MEMORY;
    *exposed =
        (struct exposed){{key, memory, nbytes, origin, rights}, only, only ? only->generation : 0};
    os_lock(&engine->regions_lock);
    int status = table_find(&engine->regions, key)              ? TBR_INVALID
                 : table_insert(&engine->regions, key, exposed) ? TBR_OK
                                                                : TBR_NO_MEMORY;
    pthread_mutex_unlock(&engine->regions_lock);
    if (status)
        free(exposed);
    return status;
}

void tbr_unregister(tbr_engine *engine, uint64_t key)
{
    os_lock(&engine->regions_lock);
    struct exposed *exposed = table_remove(&engine->regions, key);
    pthread_mutex_unlock(&engine->regions_lock);
    if (!exposed)
        return;
    for (tbr_connection *connection = engine->newest; connection; connection = connection->older) {
        connection_lock(connection);
        connection_quiesce(connection);
        if (connection->session) {
            session_forget_region(connection->session, &exposed->region);
            connection_recall(connection, exposed->region.memory, exposed->region.nbytes);
            connection_forget(connection, &exposed->region);
        }
        connection_settle(connection, NULL);
        connection_unlock(connection);
    }
    free(exposed);
}
