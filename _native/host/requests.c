/* Numbered requests to the helper. One thread reads all answers, so none waits for another. */
#include <errno.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <time.h>

#include "host.h"
#include "os/os.h"
#include "util/list.h"

enum { FLUSH_SECONDS = 2 };

struct asker {
    struct list node;
    struct host_packet *packet;
    bool is_answered;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t answered = PTHREAD_COND_INITIALIZER;
static struct list askers = {&askers, &askers};
static uint64_t last_number;
static int helper = -1;
static bool is_open;
static atomic_bool may_have_unsent;
static void (*_Atomic take_event)(const struct host_packet *event);

static void deliver(const struct host_packet *answer)
{
    pthread_mutex_lock(&lock);
    for (struct list *node = askers.next; node != &askers; node = node->next) {
        struct asker *asker = CONTAINER_OF(node, struct asker, node);
        if (asker->packet->number == answer->number) {
            *asker->packet = *answer;
            asker->is_answered = true;
        }
    }
    pthread_cond_broadcast(&answered);
    pthread_mutex_unlock(&lock);
}

static void *read_packets(void *unused)
{
    for (struct host_packet packet; recv(helper, &packet, sizeof packet, 0) == sizeof packet;) {
        if (packet.number)
            deliver(&packet);
        else if (take_event)
            take_event(&packet);
    }
    pthread_mutex_lock(&lock);
    is_open = false;
    pthread_cond_broadcast(&answered);
    pthread_mutex_unlock(&lock);
    return unused;
}

bool requests_start(int socket)
{
    pthread_t thread;
    helper = socket;
    is_open = true;
    return os_thread_start(&thread, read_packets, NULL) && !pthread_detach(thread);
}

void requests_forget(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&answered, NULL);
    list_init(&askers);
    helper = -1;
    may_have_unsent = is_open = false;
}

static bool send_packet(const struct host_packet *packet)
{
    ssize_t count;
    if (packet->kind != REQUEST_REACH && packet->kind != REQUEST_SPEED)
        may_have_unsent = true;
    while ((count = send(helper, packet, sizeof *packet, MSG_NOSIGNAL)) < 0 && errno == EINTR) {
    }
    return count > 0;
}

void tbr_host_tell(const struct host_packet *packet)
{
    send_packet(packet);
}

/* The lock is held, and is released. */
static int ask(struct host_packet *packet, const struct timespec *deadline)
{
    struct asker asker = {.packet = packet};
    packet->number = ++last_number;
    list_append(&askers, &asker.node);
    struct host_packet request = *packet;
    pthread_mutex_unlock(&lock);
    bool waits = send_packet(&request);
    pthread_mutex_lock(&lock);
    while (waits && is_open && !asker.is_answered)
        waits = !(deadline ? pthread_cond_timedwait(&answered, &lock, deadline)
                           : pthread_cond_wait(&answered, &lock));
    list_remove(&asker.node);
    pthread_mutex_unlock(&lock);
    return asker.is_answered ? packet->status : EIO;
}

int tbr_host_ask(struct host_packet *packet)
{
    int cancelling;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancelling);
    pthread_mutex_lock(&lock);
    int status = ask(packet, NULL);
    pthread_setcancelstate(cancelling, NULL);
    return status;
}

/* The exit may come from a signal's handler, on a thread that holds the lock. */
void requests_flush(void)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += FLUSH_SECONDS;
    if (may_have_unsent && !pthread_mutex_timedlock(&lock, &deadline))
        ask(&(struct host_packet){.kind = REQUEST_FLUSH}, &deadline);
}

void tbr_host_on_event(void (*take)(const struct host_packet *event))
{
    take_event = take;
}
