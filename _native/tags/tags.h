/* Tagged messages are a user of the engine like any other, with a queue of their own. One lock
 * guards all. The thread that polls lets go of it, and has the queue to itself meanwhile.
 *
 * A small message is copied behind its envelope, within the receiver's credit. Any other is lent:
 * the receiver reads it once it has a receive, and then sends a receipt. */
#ifndef TBR_TAGS_H
#define TBR_TAGS_H

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "aiotbrdma_tags.h"
#include "os/os.h"
#include "util/list.h"
#include "util/numbers.h"
#include "util/table.h"

enum envelope_type { CARRIES = 1, LENDS = 2, RECEIPT = 3 };

/* Begins each message on the channel. docs/protocol.md explains it. */
struct envelope {
    uint8_t type, status, reserved[2];
    uint32_t group;
    int64_t tag;
    uint64_t number, key; /* of a send that lends. A receipt with no number only brings credit */
    uint64_t taken;       /* the cost of all the receiver's copies that the sender is done with */
    struct tbr_form form;
};
_Static_assert(sizeof(struct envelope) == 176, "no padding");

/* An operation's user_data points to one. */
struct message {
    struct list node;
    struct partner *partner;
    enum { LEAVES, ARRIVES, IS_READ } role;
    uint64_t operation;       /* 0 while the engine does not have it */
    struct transfer *receive; /* that it is read for */
    struct envelope envelope;
    uint8_t payload[];
};

struct partner {
    struct tbr_partner route;
    struct message *inbox;
    int status, loss;
    uint64_t spent, taken_by_it; /* in the cost of copies */
    uint64_t arrived, taken, taken_told;
    uint64_t pending; /* its messages that wait for a receive or a receipt */
};

struct transfer {
    struct list node;        /* among the receives or the loans, while it waits for the partner */
    struct partner *partner; /* NULL for a receive from any */
    struct message *message; /* that a receive has matched */
    uint64_t key;            /* under which a send is lent */
    int64_t tag;
    uint8_t *memory;
    int status;
    struct tbr_form form;
};

struct tbr_tags {
    tbr_engine *engine;
    tbr_queue *queue;
    uint64_t head; /* of the queue's completions */
    uint32_t group, partner_count, connection_count;
    struct partner *partners;
    tbr_connection **connections;

    struct table transfers;
    struct list receives, loans;  /* transfers */
    struct list unmatched;        /* messages, in the order of their arrival */
    struct list unposted, posted; /* messages */
    uint64_t leaving, being_read;

    pthread_mutex_t lock;
    pthread_cond_t has_polled, has_work;
    pthread_t thread;
    uint64_t calls;
    unsigned waiters;
    bool is_polling, thread_polls, thread_sleeps, has_thread, is_stopping;
};

/* matching.c */
int send_copy(tbr_tags *tags, struct partner *partner, int64_t tag, const struct tbr_form *form,
              const void *memory);
void send_loan(tbr_tags *tags, struct transfer *send, uint64_t number);
void receive_begin(tbr_tags *tags, struct transfer *receive);
void transfer_cancel(tbr_tags *tags, struct transfer *transfer);
bool partner_listen(tbr_tags *tags, struct partner *partner);
/* The engine is done with the message. */
void message_complete(tbr_tags *tags, struct message *message, int status, uint64_t nbytes);

#endif
