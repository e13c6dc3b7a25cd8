/* A libibverbs.so.1 with one device. It only translates: queue pairs are those of _native/device,
 * and peers are found by the Python of `aiotbrdma run`. */
#ifndef TBR_LIBRARY_H
#define TBR_LIBRARY_H

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#include "host/host.h"
#include "util/list.h"

/* The version script decides what of this is exported. */
#define EXPORTED __attribute__((visibility("default")))

struct context {
    struct host *host;
    tbr_events *alarms;
    struct verbs_context extended; /* it ends with what the program sees */
};

struct pd {
    struct ibv_pd ibv;
    tbr_pd *own;
};

struct cq {
    struct ibv_cq ibv;
    tbr_cq *own;
    uint32_t events_taken;
};

/* queues.c and pairs.c */
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *completions);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);

static inline struct context *context_of(struct ibv_context *context)
{
    return CONTAINER_OF(context, struct context, extended.context);
}

/* Programs look at errno too, whatever the manual says. */
static inline int fail(int error)
{
    if (error)
        errno = error;
    return error;
}

static inline void *fail_new(int error, void *unfinished)
{
    free(unfinished);
    errno = error;
    return NULL;
}

/* The engine's threads and descriptors did not come along through fork. */
static inline int check_owner(struct ibv_context *context)
{
    return host_is_ours(context_of(context)->host) ? 0 : fail(EIO);
}

#endif
