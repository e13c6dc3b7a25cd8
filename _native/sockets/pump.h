/* A pump is a user of the engine like any other, with a queue and a thread of its own. A tunnel
 * whose socket or peer stalls stops reading from the other, and so holds up only itself. */
#ifndef TBR_PUMP_H
#define TBR_PUMP_H

#include <stdatomic.h>

#include "aiotbrdma_sockets.h"
#include "os/os.h"
#include "util/list.h"

/* Also the user_data of the operation that fills or sends it. */
struct chunk {
    struct list node;
    tbr_tunnel *tunnel;
    unsigned *owner;  /* the count of its direction */
    uint64_t receive; /* the operation, while one waits to fill it */
    size_t nbytes, written;
    _Alignas(64) uint8_t data[];
};

struct tbr_tunnel {
    struct list node, due_node;
    tbr_pump *pump;
    uint64_t tag;
    tbr_connection *connection;
    uint32_t channel;
    unsigned operations;

    int fd; /* -1 once it is closed */
    bool may_read, may_write, is_broken, was_reset;
    unsigned armed;

    /* From the socket to the channel. */
    unsigned chunks_out;
    bool has_read_end, has_sent_last, peer_takes_no_more;
    atomic_bool is_drained;
    atomic_uint quiet_drains;

    /* From the channel to the socket. */
    struct list receiving, filled;
    unsigned chunks_in, receives;
    bool is_bulk, has_received_end, has_written_end, has_received_last, is_lost;
};

struct tbr_pump {
    tbr_queue *queue;
    pthread_t thread;
    int poller, wake_fd, ended_fd;
    atomic_bool is_stopping, is_draining;

    pthread_mutex_t lock; /* of these two lists */
    struct list arrived, ended;

    /* The thread's own. */
    struct list running, due, free_chunks;
    unsigned free_count, spare_chunks, spares_in_use;
    uint64_t head;
};

/* tunnel.c, for the pump's thread */
void tunnel_start(tbr_tunnel *tunnel);
void tunnel_schedule(tbr_tunnel *tunnel);
void tunnel_note_ready(tbr_tunnel *tunnel);
void tunnel_note_completion(const struct tbr_completion *completion);
/* Moves what it can. Returns false once the tunnel has ended. */
bool tunnel_run(tbr_tunnel *tunnel);

#endif
