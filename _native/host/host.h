/* A C program's engine and device, which the helper of `aiotbrdma run` sets up. */
#ifndef TBR_HOST_H
#define TBR_HOST_H

#include "aiotbrdma_verbs.h"
#include "packet.h"
#include "util/table.h"

/* The version scripts decide under which version a name is exported. */
#define EXPORTED __attribute__((visibility("default")))

/* A process has one, which all its contexts share. */
struct host {
    tbr_device *device;
    uint32_t gid_count;
    uint8_t gids[TBR_MOST_GIDS][TBR_GID_BYTES];

    /* The rest is for the helper's calls. */
    tbr_engine *engine;
    tbr_queue *queue;
    uint64_t completions_taken;
    struct table connections; /* by their numbers */
    uint64_t last_connection;
    tbr_rail *new_rail; /* made, and not yet attached */
    struct host_buffer buffer;
};

struct host *host_open(void);
/* False for one that a forked child has inherited. */
bool host_is_ours(const struct host *host);
/* Waits until there is a connection to that device. Returns 0 or an errno. */
int host_reach(const uint8_t *gid);
/* Replaces an alias by the GID of the device that has this queue pair. Returns 0 or an errno. */
int host_resolve(uint8_t *gid, uint32_t qp_number);
/* Has the helper look for the GIDs that datagrams wait for. */
void host_find_wanted(struct host *host);

/* These three also serve our librdmacm, and need an open host. */

/* Replaces the request by its answer, and returns that one's status. Other threads go on. */
EXPORTED int tbr_host_ask(struct host_packet *packet);
/* A request that needs no answer. */
EXPORTED void tbr_host_tell(const struct host_packet *packet);
/* The function runs on the thread that reads packets, so it must not ask. */
EXPORTED void tbr_host_on_event(void (*take)(const struct host_packet *event));

/* calls.c */
/* Carries out the call in the host's buffer, and puts the answer in its place. */
void calls_answer(struct host *host, const int fds[2]);

/* requests.c */
/* Starts reading packets, and waits until the helper has set the device up. If that cannot, it says
 * why and hangs up. */
bool requests_open(struct host *host, int socket);
void requests_forget(void);
/* For a process that exits. It waits for a moment at most. */
void requests_flush(void);

#endif
