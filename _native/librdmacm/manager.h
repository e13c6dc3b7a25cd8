/* A librdmacm.so.1 for our device. Ports, and the exchange with the peer, are the helper's work.
 * This library keeps the ids and their events, and takes queue pairs through their states. */
#ifndef TBR_MANAGER_H
#define TBR_MANAGER_H

#include <errno.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdlib.h>
#include <string.h>

#include "host/host.h"
#include "util/list.h"

struct channel {
    struct rdma_event_channel cm;
    struct list events;
    int users; /* ids, and threads that wait */
};

enum stage { NEW, BOUND, HAS_ADDRESS, HAS_ROUTE, HAS_PEER };
enum message { REQUEST, REPLY, REJECTION };

struct id {
    struct rdma_cm_id cm;
    struct list node;
    uint64_t number;
    enum stage stage;
    bool is_synchronous; /* it has a channel to itself, and each call waits for its event */
    bool is_ipv6_only, has_terms, has_accepted;
    struct id *listener; /* until the program has taken this one's request */
    unsigned unacknowledged;
    uint8_t ack_timeout, traffic_class;
    struct host_terms ours, theirs;
    struct ibv_sa_path_rec path;
    struct ibv_qp_init_attr *for_requests; /* of a listener from rdma_create_ep */
};

/* It guards the list of ids, the channels' events, and each id's channel and count of events. */
extern pthread_mutex_t manager_lock;

/* ids.c */
/* The process's one context and its default domain. NULL if the device cannot be opened. */
struct ibv_pd *default_domain(void);
/* These two need the lock. */
struct id *id_new(struct rdma_event_channel *channel, void *context, enum rdma_port_space space,
                  uint64_t number);
struct id *id_find(uint64_t number);
int id_use_device(struct id *id);
void id_fill_path(struct id *id);
/* Returns as the library's calls do. */
int id_ask(struct id *id, enum request_kind kind, struct host_packet *packet);

/* events.c */
void events_take_report(const struct host_packet *report);
int events_add(struct id *id, enum rdma_cm_event_type type, int status);
/* If the id is synchronous, waits for its next event, and fails if that has. */
int events_await(struct id *id);
/* Drops the id's events, and waits until those that were taken are acknowledged. */
void events_forget(struct id *id);

/* addresses.c */
size_t address_bytes(const struct sockaddr *address);
bool address_is_any(const struct sockaddr *address);
bool address_is_loopback(const struct sockaddr *address);
struct host_address address_packed(const struct sockaddr *address);
void address_unpack(const struct host_address *packed, struct sockaddr_storage *address);
/* The own address that leads to this one. Returns 0 or an errno. */
int address_towards(const struct sockaddr *remote, struct sockaddr_storage *local);

/* connections.c */
uint8_t most_private_bytes(const struct id *id, enum message message);

/* pairs.c */
struct ibv_ah_attr path_to_peer(const struct id *id);
void pair_fail(struct id *id);
/* Brings the id's queue pair to RTS, if it has a reliable one. */
int pair_connect(struct id *id);

static inline struct id *id_of(struct rdma_cm_id *id)
{
    return (struct id *)id;
}

static inline bool is_reliable(const struct id *id)
{
    return id->cm.qp_type != IBV_QPT_UD;
}

static inline int fail(int error)
{
    if (error)
        errno = error;
    return error ? -1 : 0;
}

#endif
