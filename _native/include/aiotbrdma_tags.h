/* Messages between the ranks of a group, which are matched to receives by rank and tag. This header
 * is also the cffi declaration. Any thread may call these functions.
 *
 * Callers name each transfer by a number of their own, which is not 0 and is never used again. */
#ifndef AIOTBRDMA_TAGS_H
#define AIOTBRDMA_TAGS_H

#include "aiotbrdma.h"

typedef struct tbr_tags tbr_tags;

enum tbr_tags_limit {
    TBR_EAGER_BYTES = 131072, /* a message of up to this size may leave before it is received */
    TBR_FORM_AXES = 12
};

/* Beside an enum tbr_status. */
enum tbr_transfer_status { TBR_PENDING = -1, TBR_DOES_NOT_FIT = -2 };

/* What a tensor holds. */
struct tbr_form {
    uint64_t nbytes, count;
    uint64_t lengths[12]; /* of the axes, without those of 1 */
    uint8_t axes;
    uint8_t is_flat; /* then it goes with any shape; and if it is uint8, with any type */
    char dtype[22];
};

struct tbr_partner {
    tbr_connection *connection;
    uint32_t channel; /* of the messages. The reads use the next one */
    int status;       /* why it has ended, if the connection is NULL */
};

/* Copies the list. Only messages of the same `group` match. Returns NULL and sets errno. */
tbr_tags *tbr_tags_new(tbr_engine *engine, uint32_t group, const struct tbr_partner *partners,
                       uint32_t count);
/* Before its connections. What it has sent and the peers lack is lost. */
void tbr_tags_free(tbr_tags *tags);

/* Copies the message and sends it. Returns TBR_PENDING, with nothing done, if it must wait for its
 * receive instead. */
int tbr_tags_send_copy(tbr_tags *tags, uint32_t partner, int64_t tag, const struct tbr_form *form,
                       uintptr_t memory);
/* These two return false if memory ran out. Each needs tbr_tags_end. */
bool tbr_tags_send(tbr_tags *tags, uint64_t number, uint32_t partner, int64_t tag,
                   const struct tbr_form *form, uintptr_t memory);
/* The partner -1 is any. With no memory, the message is kept for tbr_tags_end. */
bool tbr_tags_receive(tbr_tags *tags, uint64_t number, int32_t partner, int64_t tag,
                      const struct tbr_form *form, uintptr_t memory);
/* Returns its status. With `sleeps`, not before it has ended, a signal has come or 50 ms have
 * passed. The number 0 stands for all messages that have left and have not yet arrived. */
int tbr_tags_wait(tbr_tags *tags, uint64_t number, bool sleeps);
/* Afterwards it has ended, and its memory is not touched. It spares a receive that has its message
 * if `only_unmatched`. */
void tbr_tags_cancel(tbr_tags *tags, uint64_t number, bool only_unmatched);
/* The partner that it ended with, or -1. Stores the form of a message that it got. */
int tbr_tags_report(tbr_tags *tags, uint64_t number, struct tbr_form *form);
/* Cancels and forgets it. A message that was kept is copied. False if the memory refused. */
bool tbr_tags_end(tbr_tags *tags, uint64_t number, uintptr_t memory);
/* Why a copy that was sent to the partner may not have arrived, or TBR_OK. */
int tbr_tags_loss(tbr_tags *tags, uint32_t partner);

#endif
