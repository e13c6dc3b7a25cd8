/* A forwarder is a user of the engine like any other, with a queue and a thread of its own.
 *
 * A circuit is the part of a relayed rail that lies in this relay. It has two legs, and a flow from
 * each to the other. A flow whose target stalls stops reading its source, and so holds up only
 * its own rail. */
#ifndef TBR_FORWARDER_H
#define TBR_FORWARDER_H

#include <stdatomic.h>

#include "aiotbrdma_relay.h"
#include "os/os.h"
#include "util/list.h"

/* Also the user_data of the operation that fills or sends it. */
struct chunk {
    struct list node;
    struct flow *flow;
    uint64_t receive; /* the operation, while one waits to fill it */
    size_t nbytes, written;
    _Alignas(64) uint8_t data[];
};

struct leg {
    struct tbr_leg place;
    bool is_broken;
    /* Of a socket. */
    bool may_read, may_write;
    unsigned armed;
};

struct flow {
    struct circuit *circuit;
    struct leg *source, *target;
    struct list receiving, filled;
    unsigned chunks, receives;
    bool is_bulk, source_has_ended, has_told_end;
    struct chunk *end; /* has no data */
};

struct circuit {
    struct list node, due_node;
    tbr_forwarder *forwarder;
    uint64_t tag;
    struct leg legs[2];
    struct flow flows[2];
    unsigned operations;
};

struct tbr_forwarder {
    tbr_queue *queue;
    pthread_t thread;
    int poller, wake_fd, ended_fd;
    atomic_bool is_stopping;

    pthread_mutex_t lock; /* of these two lists */
    struct list arrived, ended;

    /* The thread's own. */
    struct list running, due, free_chunks;
    unsigned free_count, spare_chunks, spares_in_use;
    uint64_t head;
};

/* circuit.c */
struct circuit *circuit_new(tbr_forwarder *forwarder, uint64_t tag, const struct tbr_leg *legs);
void circuit_free(struct circuit *circuit);
/* These are for the forwarder's thread. */
void circuit_start(struct circuit *circuit);
void circuit_schedule(struct circuit *circuit);
/* Takes the token of one of a circuit's sockets. */
void circuit_note_ready(uint64_t token);
void circuit_note_completion(const struct tbr_completion *completion);
void circuit_break(struct circuit *circuit);
/* Moves what it can. Returns false once the circuit has ended. */
bool circuit_run(struct circuit *circuit);

#endif
