/* The socket to the helper. One thread reads it, so no request waits for the answer to another. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "host.h"
#include "os/os.h"
#include "util/list.h"

enum { FLUSH_SECONDS = 2 };

struct asker {
    struct list node;
    struct host_packet *packet;
    bool is_answered;
};

union descriptors {
    struct cmsghdr header;
    char space[CMSG_SPACE(2 * sizeof(int))];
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

/* Sends these bytes, and with them the descriptor unless that is -1. */
static bool send_bytes(const void *bytes, size_t nbytes, int fd)
{
    union descriptors control = {.header = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, nbytes},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = fd < 0 ? 0 : CMSG_SPACE(sizeof fd)};
    ssize_t count;
    while ((count = sendmsg(helper, &message, MSG_NOSIGNAL)) < 0 && errno == EINTR) {
    }
    return count > 0;
}

static bool receive(struct host_buffer *buffer, int fds[2])
{
    union descriptors control;
    struct iovec room = {buffer, sizeof buffer->packet + sizeof buffer->data};
    struct msghdr message = {.msg_iov = &room,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t count;
    while ((count = recvmsg(helper, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {
    }
    struct cmsghdr *header = count > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    fds[0] = fds[1] = -1;
    if (header)
        memcpy(fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
    return count >= (ssize_t)sizeof buffer->packet;
}

static void *read_packets(void *argument)
{
    struct host *host = argument;
    struct host_buffer *buffer = &host->buffer;
    bool was_opened = false;
    for (int fds[2]; receive(buffer, fds);) {
        if (buffer->packet.kind >= FIRST_CALL) {
            calls_answer(host, fds);
            for (int at = 0; at < 2 && fds[at] >= 0; at++)
                close(fds[at]);
            send_bytes(buffer, sizeof buffer->packet + buffer->data_bytes, -1);
        } else if (buffer->packet.number) {
            was_opened = true;
            deliver(&buffer->packet);
        } else if (take_event) {
            take_event(&buffer->packet);
        }
    }
    if (was_opened)
        fputs("aiotbrdma: the helper process of `aiotbrdma run` has died, so no new peer can be "
              "reached and no lost rail returns. Start the program anew.\n",
              stderr);
    pthread_mutex_lock(&lock);
    is_open = false;
    pthread_cond_broadcast(&answered);
    pthread_mutex_unlock(&lock);
    return NULL;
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
    if (packet->kind == REQUEST_OPEN)
        return send_bytes(packet, sizeof *packet, (int)packet->id);
    if (packet->kind != REQUEST_REACH && packet->kind != REQUEST_SPEED &&
        packet->kind != REQUEST_RESOLVE)
        may_have_unsent = true;
    return send_bytes(packet, sizeof *packet, -1);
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

bool requests_open(struct host *host, int socket)
{
    pthread_t thread;
    helper = socket;
    is_open = true;
    if (!os_thread_start(&thread, read_packets, host))
        return false;
    struct host_packet request = {.kind = REQUEST_OPEN, .id = (uint64_t)tbr_queue_fd(host->queue)};
    if (!tbr_host_ask(&request)) {
        pthread_detach(thread);
        return true;
    }
    shutdown(socket, SHUT_RDWR);
    pthread_join(thread, NULL);
    return false;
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
