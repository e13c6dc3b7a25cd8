/* Making and freeing an engine. */
#include "engine.h"

#include <errno.h>
#include <stdlib.h>

tbr_engine *tbr_engine_new(unsigned max_threads)
{
    tbr_engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return NULL;
    engine->max_threads = (unsigned)clamp(max_threads, 1, MAX_THREADS);
    engine->next_tick = engine->latency_end = NEVER;
    engine->latency_fd = -1;
    engine->regions.seed = os_random();
    pthread_mutex_init(&engine->threads_lock, NULL);
    pthread_mutex_init(&engine->timer_lock, NULL);
    pthread_mutex_init(&engine->regions_lock, NULL);
    for (unsigned at = 0; at < GUARDS; at++)
        pthread_mutex_init(&engine->guards[at], NULL);
    engine->poller = os_poller_new();
    engine->timer_fd = os_timer_new();
    engine->stop_fd = os_event_new();
    if (engine->poller >= 0 && engine->timer_fd >= 0 && engine->stop_fd >= 0 &&
        threads_start(engine))
        return engine;
    int error = errno;
    tbr_engine_free(engine);
    errno = error;
    return NULL;
}

void tbr_engine_free(tbr_engine *engine)
{
    threads_stop(engine);
    for (tbr_connection *connection = engine->newest; connection; connection = connection->older)
        connection_end_now(connection);
    for (tbr_queue *queue = engine->newest_queue, *older; queue; queue = older) {
        older = queue->older;
        queue_destroy(queue);
    }
    for (tbr_connection *connection = engine->newest, *older; connection; connection = older) {
        older = connection->older;
        pthread_mutex_destroy(&connection->lock);
        pthread_cond_destroy(&connection->calm);
        free(connection);
    }
    table_clear(&engine->regions, regions_free);
    os_close(engine->latency_fd);
    os_close(engine->poller);
    os_close(engine->timer_fd);
    os_close(engine->stop_fd);
    free(engine);
}
