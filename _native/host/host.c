/* Starting this process's engine, and putting it in the launcher's hands. */
#include "host.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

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
    /* Whoever answers decides which peers reach our memory. */
    struct ucred peer;
    if (fd >= 0 && !connect(fd, (void *)&address, length) &&
        !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) &&
        peer.uid == geteuid())
        return fd;
    os_close(fd);
    return -1;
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
    if (host && (host->engine = tbr_engine_new((unsigned)larger(os_core_count(), 2))) &&
        (host->queue = tbr_queue_new(host->engine)) &&
        (host->device = tbr_device_new(host->engine)) && requests_open(host, helper))
        return host;
    if (host && host->device)
        tbr_device_free(host->device);
    if (host && host->engine)
        tbr_engine_free(host->engine);
    if (host)
        free(host->connections.entries);
    os_close(helper);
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

int host_resolve(uint8_t *gid, uint32_t qp_number)
{
    struct host_packet packet = {.kind = REQUEST_RESOLVE,
                                 .id = qp_number >> TBR_SLOT_SHIFT & 0xffff};
    memcpy(packet.gid, gid, sizeof packet.gid);
    int error = tbr_host_ask(&packet);
    if (!error)
        memcpy(gid, packet.gid, sizeof packet.gid);
    return error;
}

void host_find_wanted(struct host *host)
{
    for (uint8_t gid[TBR_GID_BYTES]; tbr_device_next_wanted(host->device, gid);) {
        struct host_packet request = {.kind = REQUEST_WANT};
        memcpy(request.gid, gid, sizeof gid);
        tbr_host_tell(&request);
    }
}
