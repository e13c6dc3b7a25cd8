/* Starting this process's engine, and putting it in the launcher's hands. */
#include "host.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "calls.h"
#include "os/os.h"
#include "util/numbers.h"

#define LAUNCHER_VARIABLE "AIOTBRDMA_LAUNCHER"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct host *_Atomic current;

bool host_is_ours(const struct host *host)
{
    return host == atomic_load_explicit(&current, memory_order_relaxed);
}

static void forget_in_child(void)
{
    current = NULL;
    pthread_mutex_init(&lock, NULL);
    requests_forget();
}

__attribute__((constructor)) static void guard_against_fork(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
}

/* A program may exit right after its last completion, while its peer still waits for an ack. */
__attribute__((destructor)) static void say_farewell(void)
{
    struct host *host = current;
    if (host) {
        requests_flush();
        tbr_device_farewell(host->device);
    }
}

/* So that a forked child closes it. */
static int own(int fd)
{
    int owned = fd < 0 ? -1 : os_duplicate(fd);
    if (fd >= 0)
        close(fd);
    return owned;
}

static int dial_launcher(void)
{
    const char *name = getenv(LAUNCHER_VARIABLE);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (!name || strlen(name) >= sizeof address.sun_path)
        return -1;
    memcpy(address.sun_path + 1, name, strlen(name));
    socklen_t length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name));
    int fd = own(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
    /* Whoever answers gets to pass us pointers. */
    struct ucred peer;
    if (fd >= 0 && !connect(fd, (void *)&address, length) &&
        !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
        peer.uid == geteuid())
        return fd;
    os_close(fd);
    return -1;
}

static bool hear(int helper, void *answer, size_t nbytes)
{
    ssize_t count;
    while ((count = recv(helper, answer, nbytes, 0)) < 0 && errno == EINTR) {
    }
    return count == (ssize_t)nbytes;
}

/* The launcher answers with our GID once it listens. If it cannot, it says why and hangs up. */
static bool introduce(int helper, struct callee *callee, struct host *host)
{
    int ends[2];
    pthread_t thread;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return false;
    callee->socket = own(ends[0]);
    bool is_sent =
        callee->socket >= 0 &&
        send_with_descriptors(helper, "", 1, (int[]){ends[1], tbr_queue_fd(callee->queue)});
    close(ends[1]);
    if (!is_sent || !os_thread_start(&thread, calls_serve, callee))
        return false;
    if (hear(helper, host->gid, sizeof host->gid) && requests_start(helper))
        return !pthread_detach(thread);
    shutdown(callee->socket, SHUT_RDWR);
    pthread_join(thread, NULL);
    return false;
}

static struct host *start(void)
{
    int helper = dial_launcher();
    if (helper < 0) {
        fputs("aiotbrdma: no launcher answers. Start the program by `aiotbrdma run -- COMMAND`, as "
              "the user and in the network namespace that it runs in.\n",
              stderr);
        return NULL;
    }
    struct host *host = calloc(1, sizeof *host);
    struct callee *callee = calloc(1, sizeof *callee);
    if (callee)
        callee->socket = -1;
    if (host && callee && (callee->engine = tbr_engine_new((unsigned)larger(os_core_count(), 2))) &&
        (callee->queue = tbr_queue_new(callee->engine)) &&
        (host->device = callee->device = tbr_device_new(callee->engine)) &&
        introduce(helper, callee, host))
        return host;
    if (callee && callee->device)
        tbr_device_free(callee->device);
    if (callee && callee->engine)
        tbr_engine_free(callee->engine);
    os_close(callee ? callee->socket : -1);
    os_close(helper);
    free(callee);
    free(host);
    return NULL;
}

/* It then stays until the process ends, so that the GID does. */
struct host *host_open(void)
{
    pthread_mutex_lock(&lock);
    if (!current)
        current = start();
    struct host *host = current;
    pthread_mutex_unlock(&lock);
    return host;
}

int host_reach(const uint8_t *gid)
{
    struct host_packet request = {.kind = REQUEST_REACH};
    memcpy(request.gid, gid, sizeof request.gid);
    return tbr_host_ask(&request);
}

void host_find_wanted(struct host *host)
{
    for (uint8_t gid[TBR_GID_BYTES]; tbr_device_next_wanted(host->device, gid);) {
        struct host_packet request = {.kind = REQUEST_WANT};
        memcpy(request.gid, gid, sizeof gid);
        tbr_host_tell(&request);
    }
}
