/* The engine's threads. They all wait on one poller, so whichever is free takes the next rail that
 * has work. A new one starts when all are busy. */
#include "engine.h"

enum { STOP_TOKEN = 0, TIMER_TOKEN = 1 };

void threads_schedule_tick(tbr_engine *engine, uint64_t deadline)
{
    if (deadline >= engine->next_tick)
        return;
    os_lock(&engine->timer_lock);
    if (deadline < engine->next_tick) {
        engine->next_tick = deadline;
        os_timer_set(engine->timer_fd, deadline);
    }
    pthread_mutex_unlock(&engine->timer_lock);
}

/* Sets the timer to the soonest deadline. Needs the timer's lock. */
static void set_timer_anew(tbr_engine *engine)
{
    uint64_t soonest = engine->latency_end;
    engine->next_tick = NEVER;
    for (tbr_connection *connection = engine->newest; connection; connection = connection->older)
        soonest = smaller(soonest, connection->deadline);
    engine->next_tick = soonest;
    os_timer_set(engine->timer_fd, soonest);
}

void threads_postpone_tick(tbr_engine *engine)
{
    os_lock(&engine->timer_lock);
    if (engine->next_tick)
        set_timer_anew(engine);
    pthread_mutex_unlock(&engine->timer_lock);
}

static void tick(tbr_engine *engine)
{
    /* Until the end of this function, nobody need set the timer. */
    engine->next_tick = 0;
    uint64_t now = os_now();
    for (tbr_connection *connection = engine->newest; connection; connection = connection->older)
        if (connection->deadline <= now + TICK_SLACK)
            connection_tick(connection, now);
    os_lock(&engine->timer_lock);
    latency_let_go_if_idle(engine, now + TICK_SLACK);
    set_timer_anew(engine);
    pthread_mutex_unlock(&engine->timer_lock);
    os_arm(engine->poller, engine->timer_fd, TIMER_TOKEN, OS_READABLE);
}

static void *work(void *argument)
{
    tbr_engine *engine = argument;
    for (uint64_t token; (token = os_wait(engine->poller)) != STOP_TOKEN;) {
        engine->idle_threads--;
        if (token == TIMER_TOKEN)
            tick(engine);
        else
            port_serve(token);
        engine->idle_threads++;
    }
    os_arm(engine->poller, engine->stop_fd, STOP_TOKEN, OS_READABLE);
    return NULL;
}

static bool add_thread(tbr_engine *engine)
{
    os_lock(&engine->threads_lock);
    bool added = !engine->stopping && engine->thread_count < engine->max_threads;
    if (added) {
        engine->idle_threads++;
        added = os_thread_start(&engine->threads[engine->thread_count], work, engine);
        engine->idle_threads -= !added;
        engine->thread_count += added;
    }
    pthread_mutex_unlock(&engine->threads_lock);
    return added;
}

bool threads_start(tbr_engine *engine)
{
    if (!os_watch(engine->poller, engine->stop_fd, STOP_TOKEN) ||
        !os_watch(engine->poller, engine->timer_fd, TIMER_TOKEN))
        return false;
    os_arm(engine->poller, engine->stop_fd, STOP_TOKEN, OS_READABLE);
    os_arm(engine->poller, engine->timer_fd, TIMER_TOKEN, OS_READABLE);
    return add_thread(engine);
}

bool threads_have_spare(tbr_engine *engine)
{
    if (engine->stopping)
        return false;
    return engine->idle_threads ||
           (engine->thread_count < engine->max_threads && add_thread(engine));
}

void threads_stop(tbr_engine *engine)
{
    os_lock(&engine->threads_lock);
    engine->stopping = true;
    pthread_mutex_unlock(&engine->threads_lock);
    if (engine->thread_count)
        os_event_signal(engine->stop_fd);
    for (unsigned at = 0; at < engine->thread_count; at++)
        pthread_join(engine->threads[at], NULL);
}
