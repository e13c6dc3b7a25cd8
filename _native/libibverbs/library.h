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

struct context {
    struct host *host;
    tbr_events *alarms;
    struct verbs_context extended; /* it ends with what the program sees */
};

struct pd {
    struct ibv_pd ibv;
    tbr_pd *own;
};

struct channel {
    struct ibv_comp_channel ibv;
    tbr_events *own;
};

struct cq {
    struct ibv_cq ibv;
    tbr_cq *own;
    uint32_t completion_events, async_events; /* that were taken */
};

struct srq {
    struct ibv_srq ibv;
    tbr_srq *own;
    uint32_t async_events;
};

struct qp {
    struct ibv_qp ibv;
    tbr_qp *own;
    uint32_t async_events;
    struct ibv_qp_init_attr init;
    struct ibv_ah_attr path; /* most of it means nothing here, but a query returns it */
};

struct ah {
    struct ibv_ah ibv;
    tbr_ah *own;
    struct tbr_ah_attr attr;
    struct resolved_ah *resolved; /* if it names an alias, one for each device there */
};

struct mr {
    struct ibv_mr ibv;
    void *mapping; /* of a dma-buf */
    size_t mapping_bytes;
};

/* events.c */
void count_async_event(const struct tbr_event *event);
/* Another thread may hold an event that names what is being destroyed. */
void await_acknowledgements(pthread_mutex_t *mutex, pthread_cond_t *cond,
                            const uint32_t *acknowledged, uint32_t taken);

/* port.c */
int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr,
               size_t nbytes);

/* aliases.c */
bool is_alias(const uint8_t *gid);
/* The device's handle for a datagram to this queue pair. It may wait for the helper. */
tbr_ah *ah_for(struct ah *ah, uint32_t qp_number);
void ah_forget_resolved(struct ah *ah);

/* addresses.c */
/* Says what to do if the path names no GID. */
void advise_on(const struct ibv_ah_attr *path);

/* queues.c and posting.c */
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *completions);
int req_notify_cq(struct ibv_cq *cq, int solicited_only);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr);

#define UNLOCKED .mutex = PTHREAD_MUTEX_INITIALIZER, .cond = PTHREAD_COND_INITIALIZER

static inline struct context *context_of(struct ibv_context *context)
{
    return CONTAINER_OF(context, struct context, extended.context);
}

static inline const struct host *host_of(struct ibv_context *context)
{
    return context_of(context)->host;
}

/* To the device, all that are valid are its own GID. */
static inline uint32_t own_gid_index(struct ibv_context *context, uint32_t index)
{
    return index < host_of(context)->gid_count ? 0 : TBR_GIDS;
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
