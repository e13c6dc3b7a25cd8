/* A group is a user of the engine like any other, with a queue of its own. Its lock guards all of
 * it, and is held by the thread that runs a collective. */
#ifndef TBR_GROUP_H
#define TBR_GROUP_H

#include <assert.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "aiotbrdma_groups.h"
#include "os/os.h"
#include "util/numbers.h"

/* How many messages to one neighbour may be unanswered, how many from it have a buffer waiting, and
 * how many pieces may lie in memory that it maps. Both ends must agree on the last. */
enum { OUTBOX_SLOTS = 16, INBOX_SLOTS = 4, SHARED_SLOTS = 4 };
/* How many direct pieces from one neighbour have their targets waiting. */
enum { DIRECT_SLOTS = 16 };

enum carriage {
    FOLLOWS = 0,    /* the payload is the rest of this message */
    COMES_NEXT = 1, /* it is the next message */
    IS_SHARED = 2   /* it lies in the sender's block, at `offset` */
};

/* Begins each message on a group's channel. docs/protocol.md explains it. */
struct header {
    uint64_t collective; /* how many the sender had finished */
    uint64_t taken;      /* how many of the receiver's shared payloads it is done with */
    uint64_t block_inode;
    int32_t block_fd;
    uint32_t nbytes;
    uint64_t offset;
    uint8_t is_label, carriage, maps_block, reserved[21];
    uint8_t label[TBR_LABEL_BYTES];
};
_Static_assert(sizeof(struct header) == 192, "no padding, and payloads begin a cache line");

#define SLOT_BYTES (sizeof(struct header) + TBR_PIECE_BYTES)

/* An operation of the engine's, whose user_data points here. */
struct ticket {
    enum {
        FOR_INBOX,
        FOR_NOTICE,
        FOR_OUTBOX,
        FOR_LOAN,
        FOR_CREDIT,
        FOR_NUMBER,
        FOR_TARGET
    } purpose;
    struct neighbour *neighbour;
    uint64_t operation; /* 0 while it is not pending */
    uint32_t number;    /* the size that arrived, or the send that lent */
};

/* A direct piece is two messages: its number, and its bytes. A sender that gives a message up lets
 * the later ones move up, and the number shows that. */
struct direct_slot {
    struct ticket receives[2];
    uint64_t number;
    uint8_t *target;
    uint32_t nbytes;
};

struct neighbour {
    tbr_group *group;
    struct tbr_neighbour route;
    uint8_t *inbox, *outbox;
    struct ticket receives[INBOX_SLOTS], sends[OUTBOX_SLOTS];
    struct ticket loans[OUTBOX_SLOTS], copies[OUTBOX_SLOTS]; /* payloads that follow a send */
    uint64_t arrived, consumed;
    struct direct_slot direct[DIRECT_SLOTS];
    uint64_t direct_sent, direct_expected, direct_taken;
    bool awaits_payload; /* the last message that arrived says that it comes next */
    bool has_failed_loan;
    int receive_status, send_status;

    /* On the notice channel, a credit is a tbr_group_notice that is none, and counts `taken`. */
    struct ticket notice_receive, credit_send;
    struct tbr_group_notice credit;
    struct {
        struct tbr_group_notice head;
        uint8_t text[TBR_NOTICE_BYTES];
    } heard;
    bool has_notice;
    int notice_status;

    uint8_t *shared; /* its part of our block, if it is on this host */
    bool maps_ours, has_tried_mapping;
    const uint8_t *view; /* of its block */
    uint64_t view_bytes;
    uint64_t shared_count, taken_by_it, taken, taken_told;
};

struct run {
    const struct tbr_schedule *schedule;
    uint8_t *arrays[TBR_PIECE + 1];
    uint8_t *source_copy;
    const uint8_t *shape; /* the first that a label had */
    uint32_t told, relayed, sent, stored;
    uint32_t expected; /* the direct pieces of so many stores have their targets waiting */
    uint32_t loans;    /* sends that still hold an array */
    bool has_begun, disagrees;
};

struct tbr_group {
    tbr_queue *queue;
    uint64_t head;                    /* of the queue's completions */
    bool has_unsubmitted, has_output; /* receives alone can wait for the next collective */
    uint32_t rank, size, neighbour_count, relay_count;
    struct neighbour *neighbours;
    struct tbr_relay *relays;
    tbr_connection **connections;
    bool has_few_cores;

    uint8_t *boxes, *block, *labels, *told, *scratch;
    uint64_t told_capacity, scratch_capacity, block_inode;
    int block_fd;

    struct run run;
    atomic_int outcome;
    struct tbr_group_report report;

    pthread_mutex_t lock;
    atomic_bool is_stopping;
    pthread_cond_t has_work;
    pthread_t thread;
    bool has_thread, is_in_background;
    int outcome_fd;
};

/* group.c. Only the first failure counts. */
void group_fail(tbr_group *group, const struct neighbour *culprit, int outcome, int status);

/* messages.c */
bool messages_open(tbr_group *group);
void messages_submit(tbr_group *group);
void messages_poll(tbr_group *group, bool drives, unsigned flags);
void messages_check_losses(tbr_group *group);
/* Afterwards the engine touches no array. */
void messages_recall_arrays(tbr_group *group);
/* Returns whether all sends have been answered. With `sends_too` they are cancelled. */
bool messages_stop(tbr_group *group, bool sends_too);
void messages_close(tbr_group *group);
/* With `label`, a label, and otherwise a piece. Returns false if it must wait for room. */
bool neighbour_send(struct neighbour *neighbour, const uint8_t *label, const uint8_t *payload,
                    uint32_t nbytes, bool lends);
/* These three are for direct pieces. Each returns false if it must wait. */
bool neighbour_send_direct(struct neighbour *neighbour, const uint8_t *payload, uint32_t nbytes,
                           bool lends);
bool neighbour_expect_direct(struct neighbour *neighbour, uint8_t *target, uint32_t nbytes);
bool neighbour_take_direct(struct neighbour *neighbour);
/* The next message of this collective, or NULL. It stays until neighbour_consume. */
const struct header *neighbour_peek(struct neighbour *neighbour, const uint8_t **payload);
void neighbour_consume(struct neighbour *neighbour);
void neighbour_check_notice(struct neighbour *neighbour);

/* average.c. The step that has the terms of all ranks divides. */
void average_step(const struct tbr_step *step, unsigned reduction, uint32_t ranks, uint8_t *target,
                  const uint8_t *first, const uint8_t *second);

/* schedule.c */
void schedule_begin(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                    const void *source);
/* Does a little of what is possible, and returns false if nothing was. */
bool schedule_advance(tbr_group *group, bool may_send);
void schedule_end(tbr_group *group);

#endif
