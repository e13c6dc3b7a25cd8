/* The pump's thread, and how tunnels come to it and leave it. */
#include "pump.h"

#include <errno.h>
#include <stdlib.h>

enum { WAKE_TOKEN = 1, QUEUE_TOKEN = 2 };

static void take_arrivals(tbr_pump *pump)
{
    os_event_clear(pump->wake_fd);
    os_lock(&pump->lock);
    for (tbr_tunnel *tunnel; (tunnel = LIST_FIRST(&pump->arrived, tbr_tunnel, node));) {
        list_remove(&tunnel->node);
        list_append(&pump->running, &tunnel->node);
        tunnel_start(tunnel);
    }
    pthread_mutex_unlock(&pump->lock);
}

static void look_at_all(tbr_pump *pump)
{
    for (struct list *node = pump->running.next; node != &pump->running; node = node->next)
        tunnel_note_ready(CONTAINER_OF(node, tbr_tunnel, node));
}

static void reap(tbr_pump *pump, unsigned flags)
{
    const struct tbr_completion *completions = tbr_completions(pump->queue);
    uint64_t tail = tbr_poll(pump->queue, pump->head, NULL, flags);
    while (pump->head != tail)
        tunnel_note_completion(&completions[pump->head++ % TBR_RING_ENTRIES]);
}

static void run_due(tbr_pump *pump)
{
    for (tbr_tunnel *tunnel; (tunnel = LIST_FIRST(&pump->due, tbr_tunnel, due_node));) {
        list_remove(&tunnel->due_node);
        if (tunnel_run(tunnel))
            continue;
        list_remove(&tunnel->due_node);
        list_remove(&tunnel->node);
        os_lock(&pump->lock);
        list_append(&pump->ended, &tunnel->node);
        pthread_mutex_unlock(&pump->lock);
        os_event_signal(pump->ended_fd);
    }
}

static void *run(void *argument)
{
    tbr_pump *pump = argument;
    for (bool is_stopping = false; !is_stopping || !list_empty(&pump->running);) {
        uint64_t tokens[OS_MOST_EVENTS];
        unsigned count = os_wait_for_input(pump->poller, tokens, -1), flags = 0;
        for (unsigned at = 0; at < count; at++) {
            if (tokens[at] == QUEUE_TOKEN)
                flags = TBR_POLL_WOKEN;
            else if (tokens[at] == WAKE_TOKEN)
                take_arrivals(pump);
            else
                tunnel_note_ready((tbr_tunnel *)(uintptr_t)tokens[at]);
        }
        if (pump->is_stopping && !is_stopping) {
            is_stopping = true;
            take_arrivals(pump);
            look_at_all(pump);
        }
        if (pump->is_draining && atomic_exchange(&pump->is_draining, false))
            look_at_all(pump);
        if (flags)
            reap(pump, flags);
        run_due(pump);
    }
    reap(pump, 0);
    return NULL;
}

tbr_tunnel *tbr_tunnel_new(tbr_pump *pump, uint64_t tag, tbr_connection *connection,
                           uint32_t channel, int socket_fd)
{
    tbr_tunnel *tunnel = malloc(sizeof *tunnel);
    if (!tunnel)
        return NULL;
    *tunnel = (tbr_tunnel){.pump = pump, .tag = tag, .connection = connection, .channel = channel};
    if ((tunnel->fd = os_duplicate(socket_fd)) < 0) {
        free(tunnel);
        return NULL;
    }
    list_init(&tunnel->node);
    list_init(&tunnel->due_node);
    list_init(&tunnel->receiving);
    list_init(&tunnel->filled);
    os_lock(&pump->lock);
    list_append(&pump->arrived, &tunnel->node);
    pthread_mutex_unlock(&pump->lock);
    os_event_signal(pump->wake_fd);
    return tunnel;
}

bool tbr_tunnel_drain(tbr_tunnel *tunnel)
{
    tunnel->quiet_drains++;
    if (!atomic_exchange(&tunnel->pump->is_draining, true))
        os_event_signal(tunnel->pump->wake_fd);
    return tunnel->is_drained;
}

int tbr_pump_fd(tbr_pump *pump)
{
    return pump->ended_fd;
}

uint64_t tbr_pump_reap(tbr_pump *pump)
{
    os_lock(&pump->lock);
    tbr_tunnel *tunnel = LIST_FIRST(&pump->ended, tbr_tunnel, node);
    if (tunnel)
        list_remove(&tunnel->node);
    else
        os_event_clear(pump->ended_fd);
    pthread_mutex_unlock(&pump->lock);
    if (!tunnel)
        return 0;
    uint64_t tag = tunnel->tag;
    free(tunnel);
    return tag;
}

static void destroy(tbr_pump *pump)
{
    while (!list_empty(&pump->ended))
        tbr_pump_reap(pump);
    for (struct chunk *chunk; (chunk = LIST_FIRST(&pump->free_chunks, struct chunk, node));) {
        list_remove(&chunk->node);
        free(chunk);
    }
    if (pump->queue)
        tbr_queue_free(pump->queue);
    os_close(pump->poller);
    os_close(pump->wake_fd);
    os_close(pump->ended_fd);
    pthread_mutex_destroy(&pump->lock);
    free(pump);
}

tbr_pump *tbr_pump_new(tbr_engine *engine, unsigned spare_chunks)
{
    tbr_pump *pump = malloc(sizeof *pump);
    if (!pump)
        return NULL;
    *pump = (tbr_pump){.queue = tbr_queue_new(engine),
                       .poller = os_poller_new(),
                       .wake_fd = os_event_new(),
                       .ended_fd = os_event_new(),
                       .spare_chunks = spare_chunks};
    pthread_mutex_init(&pump->lock, NULL);
    struct list *lists[] = {&pump->arrived, &pump->ended, &pump->running, &pump->due,
                            &pump->free_chunks};
    for (size_t at = 0; at < sizeof lists / sizeof *lists; at++)
        list_init(lists[at]);
    if (pump->queue && pump->ended_fd >= 0 &&
        os_watch_input(pump->poller, pump->wake_fd, WAKE_TOKEN) &&
        os_watch_input(pump->poller, tbr_queue_fd(pump->queue), QUEUE_TOKEN) &&
        os_thread_start(&pump->thread, run, pump))
        return pump;
    int error = errno;
    destroy(pump);
    errno = error;
    return NULL;
}

void tbr_pump_free(tbr_pump *pump)
{
    pump->is_stopping = true;
    os_event_signal(pump->wake_fd);
    pthread_join(pump->thread, NULL);
    destroy(pump);
}
