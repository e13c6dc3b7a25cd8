/* A rail on a reliable queue pair. verbs_setup.c opens it, verbs_memory.c registers the user's
 * memory, and verbs.c moves the bytes. libibverbs is loaded at first need. */
#ifndef TBR_VERBS_H
#define TBR_VERBS_H

#include "rail.h"

#if __has_include(<infiniband/verbs.h>)
#define HAS_VERBS_HEADERS
#include <infiniband/verbs.h>

#include "os/os.h"
#include "util/numbers.h"

/* Both ends must agree on the first two. The slots beyond the credits take credit notes. */
#define VERBS_CREDITS 16u
#define VERBS_SLOT_BYTES (32 * KIB)
#define VERBS_SLOTS 20u
#define VERBS_BOUNCE_BYTES (256 * KIB)
#define VERBS_REGISTRATIONS 64u
#define VERBS_READS 4u
#define VERBS_REQUESTS (2 * VERBS_SLOTS + VERBS_READS)

/* Every SEND begins with this. With `loan_bytes` the receiver fetches the bytes itself. */
struct verbs_header {
    uint32_t consumed; /* how many of the receiver's messages the sender is done with */
    uint32_t loan_bytes;
    uint64_t loan_address;
    uint32_t loan_key, reserved;
};

struct verbs_slot {
    struct verbs_header header;
    uint8_t bytes[VERBS_SLOT_BYTES - sizeof(struct verbs_header)];
};

struct verbs_pool {
    struct verbs_slot sends[VERBS_SLOTS], receives[VERBS_SLOTS];
    uint8_t bounce[VERBS_BOUNCE_BYTES];
};

struct registration {
    const void *owner; /* NULL if the entry is free */
    uintptr_t start, end;
    struct ibv_mr *mr; /* NULL if the device refused */
    bool is_source;
    bool is_changing;    /* a thread is in the driver for it, without the lock */
    bool is_forgotten;   /* its owner has ended */
    uint32_t lent_until; /* the count of sent messages when it was last lent */
    uint64_t used_at;
};

/* The fetching of a loan, in parts, so that one is checksummed while the next ones travel. */
struct pull {
    size_t nbytes, part_bytes;         /* 0 if there is none */
    size_t landed, taken;              /* by the card, and by the reader */
    const struct registration *target; /* NULL for the bounce buffer */
};

struct verbs_rail {
    tbr_rail rail;
    pthread_mutex_t lock; /* never held while a driver may sleep */
    pthread_cond_t changed;
    struct ibv_context *context;
    struct ibv_pd *domain;
    struct ibv_comp_channel *channel;
    struct ibv_cq *queue;
    struct ibv_qp *pair;
    struct ibv_mr *pool_mr;
    struct verbs_pool *pool;
    struct tbr_verbs_address local;
    uint8_t port, gid_index;
    uint64_t window_bytes; /* 0 if the device cannot register enough at once */
    uint8_t most_reads;
    int error;

    bool may_send;              /* the peer's queue pair is known to be ready */
    uint32_t posted, completed; /* SENDs of every kind */
    uint32_t sent, consumed_by_peer;
    uintptr_t loans[VERBS_CREDITS]; /* the address that each unconsumed message lends, or 0 */

    struct arrival {
        uint32_t slot, nbytes;
    } arrivals[VERBS_CREDITS];
    uint32_t arrived, consumed, announced;
    bool owes_note;
    size_t taken; /* of the first arrival */
    struct pull pull;

    struct registration registrations[VERBS_REGISTRATIONS];
    uint64_t uses;
};

#define VERBS_FUNCTIONS(X) \
    X(ibv_get_device_list) \
    X(ibv_free_device_list) \
    X(ibv_get_device_name) \
    X(ibv_open_device) \
    X(ibv_close_device) \
    X(ibv_query_device) \
    X(ibv_query_port) \
    X(ibv_query_gid) \
    X(ibv_alloc_pd) \
    X(ibv_dealloc_pd) \
    X(ibv_reg_mr) \
    X(ibv_dereg_mr) \
    X(ibv_create_comp_channel) \
    X(ibv_destroy_comp_channel) \
    X(ibv_create_cq) \
    X(ibv_destroy_cq) \
    X(ibv_get_cq_event) X(ibv_ack_cq_events) X(ibv_create_qp) X(ibv_modify_qp) X(ibv_destroy_qp)
#undef ibv_query_port
#undef ibv_reg_mr
#define DECLARE_POINTER(name) __typeof__(name) *name;
extern struct verbs_library {
    VERBS_FUNCTIONS(DECLARE_POINTER)
} library;

/* verbs.c */
extern const struct rail_kind verbs_kind;
void verbs_post_receive(struct verbs_rail *verbs, uint32_t slot);
void verbs_let_goodbye_leave(struct verbs_rail *verbs);

/* verbs_memory.c. The rail must be locked. The first two let go of the lock meanwhile. */
void verbs_register(struct verbs_rail *verbs, const struct extent *extent, const void *data,
                    size_t nbytes, bool is_source);
void verbs_deregister_forgotten(struct verbs_rail *verbs);
/* NULL if the bytes must be copied instead. */
struct registration *verbs_registration(struct verbs_rail *verbs, const struct extent *extent,
                                        const void *data, size_t nbytes, bool is_source);

/* verbs_setup.c */
void verbs_close(tbr_rail *rail);

#endif
#endif
