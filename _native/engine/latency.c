/* Keeping the CPUs out of deep sleep while small operations flow. Waking from it takes several
 * times as long as such an operation, and a cable's interrupt may come to any core. */
#include <fcntl.h>
#include <unistd.h>

#include "engine.h"

/* This many small reads in a window are a flow. Heartbeats stay below it. */
#define WINDOW (100 * MILLISECOND)
#define READS_IN_A_FLOW 32
#define HOLD_FOR (500 * MILLISECOND)
/* It allows the shallow states. With 0 the cores would poll, and take power from the GPU. */
#define TOLERATED_MICROSECONDS 20

/* Returns a descriptor that limits the latency while it is open, or -1 if we may not. */
static int ask_kernel(void)
{
    int fd = open("/dev/cpu_dma_latency", O_WRONLY | O_CLOEXEC), owned = -1;
    if (fd < 0)
        return -1;
    if (write(fd, &(int32_t){TOLERATED_MICROSECONDS}, sizeof(int32_t)) > 0)
        owned = os_duplicate(fd);
    close(fd);
    return owned;
}

void latency_note_small_read(tbr_connection *connection, uint64_t now)
{
    if (now > connection->small_reads_since + WINDOW) {
        connection->small_reads_since = now;
        connection->small_reads = 0;
    }
    if (++connection->small_reads != READS_IN_A_FLOW)
        return;
    tbr_engine *engine = connection->engine;
    os_lock(&engine->timer_lock);
    if (engine->latency_fd < 0)
        engine->latency_fd = ask_kernel();
    uint64_t end = engine->latency_end = engine->latency_fd < 0 ? NEVER : now + HOLD_FOR;
    pthread_mutex_unlock(&engine->timer_lock);
    threads_schedule_tick(engine, end);
}

void latency_let_go_if_idle(tbr_engine *engine, uint64_t now)
{
    if (now < engine->latency_end)
        return;
    os_close(engine->latency_fd);
    engine->latency_fd = -1;
    engine->latency_end = NEVER;
}
