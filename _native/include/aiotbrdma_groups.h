/* The collectives of a group of ranks. This header is also the cffi declaration.
 *
 * A collective begins with every rank telling all others its label, and with it a small array. If
 * the labels agree, each rank follows its schedule. A group runs one collective at a time. */
#ifndef AIOTBRDMA_GROUPS_H
#define AIOTBRDMA_GROUPS_H

#include "aiotbrdma.h"

typedef struct tbr_group tbr_group;

enum tbr_group_limit {
    TBR_LABEL_BYTES = 128,
    TBR_SHAPE_BYTES = 40,     /* a label's last. If they begin with 0 they agree with any others */
    TBR_PIECE_BYTES = 262144, /* the most that one step moves */
    TBR_NOTICE_BYTES = 1024
};

/* The group receives on all three channels. Its caller sends the notice of a failure. */
struct tbr_neighbour {
    tbr_connection *connection;
    uint32_t channel, notice_channel, direct_channel;
    bool is_told; /* our label by us, and not by a relay */
};

/* The next label from the neighbour `from` is the rank `origin`'s, and goes on to `onward`. */
struct tbr_relay {
    uint32_t from, origin;
    int32_t onward; /* or -1 */
};

/* What a rank that cannot go on sends on the notice channel, with text of up to TBR_NOTICE_BYTES.
 */
struct tbr_group_notice {
    uint64_t is_notice; /* not 0 */
    uint64_t finished;  /* how many collectives it has finished */
};

/* A place is one of these << TBR_ARRAY_SHIFT | an offset. */
enum tbr_array {
    TBR_NOWHERE = 0,
    TBR_SOURCE = 1,
    TBR_OUT = 2,
    TBR_SCRATCH = 3,
    TBR_TOLD = 4, /* what came with the labels, `told_bytes` for each rank */
    TBR_PIECE = 5 /* the next that the step's neighbour has sent */
};
enum { TBR_ARRAY_SHIFT = 56 };

/* Sends `first` to the neighbour; or stores `first`, combined with any `second`, in `target`. */
struct tbr_step {
    uint64_t first, second, target;
    uint32_t nbytes;
    uint32_t after;    /* how many steps of the other kind must have ended */
    int32_t neighbour; /* -1 for a store that takes no piece */
    /* For an average, of how many ranks each operand is the sum; or else 0. */
    uint16_t first_terms, second_terms;
    /* At both ends of a piece that is stored as it is: it is received in its target. */
    bool is_direct;
};

/* The sends take place in their order, and the stores in theirs. */
struct tbr_schedule {
    uint8_t label[128];
    uint8_t reduction;
    int32_t teller; /* the one rank whose label carries its source, or -1 for all */
    bool is_eager;  /* sends need not wait for the labels, since none is relayed */
    uint64_t told_bytes, source_bytes, out_bytes, scratch_bytes;
    /* The one offset in `out` at which the source may lie. Otherwise one that overlaps is copied.
     */
    int64_t source_within;
    const struct tbr_step *sends, *stores;
    uint32_t send_count, store_count;
};

enum tbr_outcome {
    TBR_FINISHED = 0,
    TBR_RUNNING = 1,
    TBR_MISMATCHED = 2, /* no array was changed, and the group goes on */
    /* After these the group runs nothing more, and touches no array. */
    TBR_HEARD_NOTICE = 3,
    TBR_FAILED = 4, /* with an enum tbr_status, on a neighbour's connection or here */
    TBR_STOPPED = 5
};

struct tbr_group_report {
    uint64_t finished;
    const uint8_t *labels; /* of each rank, in the last collective */
    int neighbour;         /* who is behind a failure, or -1 */
    int status;
    int awaited; /* the first rank whose label the last collective lacked, or -1 */
    const uint8_t *notice;
    uint32_t notice_bytes;
};

/* Copies the lists. Its buffers are made by the first collective. Returns NULL and sets errno. */
tbr_group *tbr_group_new(tbr_engine *engine, uint32_t rank, uint32_t size,
                         const struct tbr_neighbour *neighbours, uint32_t neighbour_count,
                         const struct tbr_relay *relays, uint32_t relay_count);
/* Before its connections. What it has sent and the peers lack is lost. */
void tbr_group_free(tbr_group *group);
const struct tbr_group_report *tbr_group_report(tbr_group *group);

/* Only tells the other ranks. Returns whether they need no more of this one to finish. */
bool tbr_group_begin(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                     const void *source);
/* These two return an outcome. While that is TBR_RUNNING, the group has the schedule and arrays.
 * With no schedule they go on with the collective that has been begun.
 * The first works on the caller's thread, and returns after a signal or 50 ms at most. */
int tbr_group_run(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                  const void *source);
/* Leaves the collective to the group's own thread, unless it ends within a moment. */
int tbr_group_start(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                    const void *source);
/* Readable when that thread has an outcome. Cleared by tbr_group_outcome. */
int tbr_group_fd(tbr_group *group);
int tbr_group_outcome(tbr_group *group);

/* Any thread may call it, and again. When it returns, no array is touched any more. The result says
 * whether all that was sent has been answered, so that freeing the group would lose nothing. */
bool tbr_group_stop(tbr_group *group);

#endif
