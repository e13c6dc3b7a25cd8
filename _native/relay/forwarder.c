/* The forwarder's thread, and how circuits come to it and leave it. */
#include "forwarder.h"

#include <errno.h>
#include <stdlib.h>

enum { WAKE_TOKEN = 1, QUEUE_TOKEN = 2 };

static void take_arrivals(tbr_forwarder *forwarder)
{
    os_event_clear(forwarder->wake_fd);
    os_lock(&forwarder->lock);
    for (struct circuit *circuit;
         (circuit = LIST_FIRST(&forwarder->arrived, struct circuit, node));) {
        list_remove(&circuit->node);
        list_append(&forwarder->running, &circuit->node);
        circuit_start(circuit);
    }
    pthread_mutex_unlock(&forwarder->lock);
}

static void reap(tbr_forwarder *forwarder, unsigned flags)
{
    const struct tbr_completion *completions = tbr_completions(forwarder->queue);
    uint64_t tail = tbr_poll(forwarder->queue, forwarder->head, NULL, flags);
    while (forwarder->head != tail)
        circuit_note_completion(&completions[forwarder->head++ % TBR_RING_ENTRIES]);
}

static void run_due(tbr_forwarder *forwarder)
{
    for (struct circuit *circuit;
         (circuit = LIST_FIRST(&forwarder->due, struct circuit, due_node));) {
        list_remove(&circuit->due_node);
        if (circuit_run(circuit))
            continue;
        list_remove(&circuit->due_node);
        list_remove(&circuit->node);
        os_lock(&forwarder->lock);
        list_append(&forwarder->ended, &circuit->node);
        pthread_mutex_unlock(&forwarder->lock);
        os_event_signal(forwarder->ended_fd);
    }
}

static void *run(void *argument)
{
    tbr_forwarder *forwarder = argument;
    struct list *running = &forwarder->running;
    for (bool is_stopping = false; !is_stopping || !list_empty(running);) {
        uint64_t tokens[OS_MOST_EVENTS];
        unsigned count = os_wait_for_input(forwarder->poller, tokens, -1), flags = 0;
        for (unsigned at = 0; at < count; at++) {
            if (tokens[at] == QUEUE_TOKEN)
                flags = TBR_POLL_WOKEN;
            else if (tokens[at] == WAKE_TOKEN)
                take_arrivals(forwarder);
            else
                circuit_note_ready(tokens[at]);
        }
        if (forwarder->is_stopping && !is_stopping) {
            is_stopping = true;
            take_arrivals(forwarder);
            for (struct list *node = running->next; node != running; node = node->next)
                circuit_break(CONTAINER_OF(node, struct circuit, node));
        }
        if (flags)
            reap(forwarder, flags);
        run_due(forwarder);
    }
    reap(forwarder, 0);
    return NULL;
}

int tbr_forward(tbr_forwarder *forwarder, uint64_t tag, const struct tbr_leg *legs)
{
    struct circuit *circuit = circuit_new(forwarder, tag, legs);
    if (!circuit)
        return errno;
    os_lock(&forwarder->lock);
    list_append(&forwarder->arrived, &circuit->node);
    pthread_mutex_unlock(&forwarder->lock);
    os_event_signal(forwarder->wake_fd);
    return 0;
}

int tbr_forwarder_fd(tbr_forwarder *forwarder)
{
    return forwarder->ended_fd;
}

uint64_t tbr_forwarder_reap(tbr_forwarder *forwarder)
{
    os_lock(&forwarder->lock);
    struct circuit *circuit = LIST_FIRST(&forwarder->ended, struct circuit, node);
    if (circuit)
        list_remove(&circuit->node);
    else
        os_event_clear(forwarder->ended_fd);
    pthread_mutex_unlock(&forwarder->lock);
    if (!circuit)
        return 0;
    uint64_t tag = circuit->tag;
    circuit_free(circuit);
    return tag;
}

static void destroy(tbr_forwarder *forwarder)
{
    while (!list_empty(&forwarder->ended))
        tbr_forwarder_reap(forwarder);
    for (struct chunk *chunk; (chunk = LIST_FIRST(&forwarder->free_chunks, struct chunk, node));) {
        list_remove(&chunk->node);
        free(chunk);
    }
    if (forwarder->queue)
        tbr_queue_free(forwarder->queue);
    os_close(forwarder->poller);
    os_close(forwarder->wake_fd);
    os_close(forwarder->ended_fd);
    pthread_mutex_destroy(&forwarder->lock);
    free(forwarder);
}

tbr_forwarder *tbr_forwarder_new(tbr_engine *engine, unsigned spare_chunks)
{
    tbr_forwarder *forwarder = malloc(sizeof *forwarder);
    if (!forwarder)
        return NULL;
    *forwarder = (tbr_forwarder){.queue = tbr_queue_new(engine),
                                 .poller = os_poller_new(),
                                 .wake_fd = os_event_new(),
                                 .ended_fd = os_event_new(),
                                 .spare_chunks = spare_chunks};
    pthread_mutex_init(&forwarder->lock, NULL);
    struct list *lists[] = {&forwarder->arrived, &forwarder->ended, &forwarder->running,
                            &forwarder->due, &forwarder->free_chunks};
    for (size_t at = 0; at < sizeof lists / sizeof *lists; at++)
        list_init(lists[at]);
    if (forwarder->queue && forwarder->ended_fd >= 0 &&
        os_watch_input(forwarder->poller, forwarder->wake_fd, WAKE_TOKEN) &&
        os_watch_input(forwarder->poller, tbr_queue_fd(forwarder->queue), QUEUE_TOKEN) &&
        os_thread_start(&forwarder->thread, run, forwarder))
        return forwarder;
    int error = errno;
    destroy(forwarder);
    errno = error;
    return NULL;
}

void tbr_forwarder_free(tbr_forwarder *forwarder)
{
    forwarder->is_stopping = true;
    os_event_signal(forwarder->wake_fd);
    pthread_join(forwarder->thread, NULL);
    destroy(forwarder);
}
