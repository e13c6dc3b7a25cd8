/* The device is a user of the engine like any other, with one queue. One lock guards all of it.
 *
 * Writes, reads and atomics are the engine's own, fenced, through the responder's gate. Only sends
 * and immediates need the responder's device, and travel as messages. */
#ifndef TBR_DEVICE_H
#define TBR_DEVICE_H

#include <assert.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "aiotbrdma_verbs.h"
#include "core/user_memory.h"
#include "messages.h"
#include "os/os.h"
#include "os/spin.h"
#include "util/list.h"
#include "util/numbers.h"
#include "util/table.h"

#define STANDING_RECEIVES 8u
/* What is stored last of a large read or send. */
#define TAIL_BYTES 64u
#define RETRY_FOR_EVER 7
/* With more operations in flight, a request may wait a moment to travel with others. */
#define FEW_OPERATIONS 8
#define LARGEST_PACKED 1024u
/* Reads up to this size overlap each other. They arrive in private memory, and are stored in turn.
 */
#define LARGEST_STAGED (256 * KIB)
#define MOST_STAGED 64

/* An operation's user_data is a pointer with one of the first two in its low bit. Or it is a
 * generation, whose top bit is set, above a request's index or FETCH. */
enum { TAG_MESSAGE = 0, TAG_CHANNEL = 1 };
#define FETCH UINT32_MAX
#define FIRST_GENERATION UINT32_C(0x80000000)

struct tbr_device {
    tbr_engine *engine;
    tbr_queue *queue;
    pthread_mutex_t lock;
    atomic_uint contenders;
    bool is_closed, has_unsubmitted, has_output; /* receives alone can wait for the next poll */
    uint64_t head;                               /* of the queue's completions */

    struct list peers, qps, cqs, pds, event_queues;
    struct list runnable; /* queue pairs with something to do */
    struct list timed;    /* queue pairs with a deadline */
    struct list replying; /* queue pairs whose ack waits for the caller's reply */
    struct list mailboxes, srqs, ahs;
    struct list outboxes; /* datagrams for GIDs that have no connection yet */
    struct list crowded;  /* queue pairs whose next datagram waits for room */
    unsigned outbox_count;
    atomic_uint unannounced; /* outboxes that tbr_device_next_wanted has not given */
    bool holds_datagrams;    /* one that has come waits for a receive */
    uint8_t gid[TBR_GID_BYTES];
    struct table numbers, generations, regions;
    uint32_t slot, last_number, last_generation, last_domain, last_key;
    uint64_t last_loan, secret[4];
    tbr_qp *recent_qp;
    const struct mr *recent_mr;
    uint64_t sends_pending, receives_pending;
    unsigned exposed_regions, uncached_regions;

    pthread_t thread;
    int kick_fd;
    bool has_thread, is_stopping;
    bool stands_by; /* the thread is not watching the queue, since a caller polls it */
    bool has_lease; /* that caller reads the rails, and the engine's threads do not */
    uint64_t polled_at, wakes_at;
    uint64_t drives_from;      /* until then, callers leave the rails to the engine's threads */
    _Atomic uint64_t found_at; /* when a caller that polls last got a completion */
};

struct tbr_events {
    tbr_device *device;
    struct list node, pending;
    void (*on_take)(const struct tbr_event *event);
    unsigned users;
    atomic_int fd;
};

struct tbr_pd {
    tbr_device *device;
    struct list node;
    uint32_t number;
    unsigned users;
};

struct mr {
    tbr_pd *pd;
    uint8_t *memory; /* NULL if it is in parts */
    uint64_t nbytes, iova;
    uint32_t key;
    unsigned access;
    bool is_uncached;
};

enum arming { UNARMED, FOR_SOLICITED, FOR_ANY };

struct tbr_cq {
    tbr_device *device;
    struct list node;
    tbr_events *channel, *alarms;
    uint64_t tag;
    struct tbr_wc *entries;
    uint32_t capacity, first;
    atomic_uint count;
    unsigned users;
    enum arming arming;
    bool has_overflowed;
};

/* A channel that we receive on. It outlives its queue pairs, and discards what comes for none. */
struct qp_channel {
    struct peer *peer;
    tbr_qp *qp;
    uint16_t number;
    uint16_t carrier; /* its number among the connection's channels */
    uint32_t arrived, taken;
    uint32_t sizes[STANDING_RECEIVES];
    _Alignas(8) uint8_t buffers[STANDING_RECEIVES][MESSAGE_BYTES];
};

/* A message on its way. */
struct device_message {
    struct list node;
    struct peer *peer;
    uint32_t nbytes;
    uint16_t carrier;
    uint8_t dgid[TBR_GID_BYTES]; /* of a datagram that has not left */
    _Alignas(8) uint8_t bytes[];
};

struct peer {
    tbr_device *device;
    struct list node, messages;
    uint8_t gid[TBR_GID_BYTES];
    tbr_connection *outgoing, *incoming;
    bool is_lost;
    unsigned channel_count, controls_pending, datagrams_pending;
    uint64_t receives_pending;
    uint64_t crowded_since; /* when it was found to have no room for datagrams, or 0 */
    struct qp_channel *datagrams, *channels[QP_CHANNELS];
};

struct send {
    struct tbr_wr wr; /* its list is the queue pair's copy */
    uint64_t loan;    /* the key under which the responder reads it */
    uint8_t *pack;    /* a copy of it and of the next ones, `packed` in all */
    uint8_t *staged;  /* where a read arrives */
    void *copy;       /* of a gathered write; or the message that a datagram is */
    uint32_t nbytes;
    uint16_t packed, operations; /* the second are the engine's, still pending */
    uint8_t status;
    bool awaits_ack;
    bool is_uncached; /* some of its memory may be */
};

struct receive {
    uint64_t wr_id;
    uint32_t num_sge;
    struct tbr_sge sges[];
};

/* Posted receives. Each queue pair has such a queue, to itself or with others. */
struct tbr_srq {
    tbr_pd *pd;
    tbr_events *alarms;
    uint64_t tag;
    struct list node;
    struct list waiting; /* queue pairs that have a message for it */
    uint8_t *entries;
    struct tbr_srq_attr attr;
    uint32_t first, count;
    unsigned users;
    uint64_t emptied_at;
};

struct tbr_ah {
    tbr_pd *pd;
    struct list node;
    struct tbr_ah_attr attr;
};

/* The queue pair at the other end, as its hello described it. */
struct partner {
    uint32_t generation; /* 0 until then */
    uint16_t channel;
    uint8_t access;
    bool is_gone;
};

/* Counts run freely. Requests from `head` to `next` have started, and those up to `tail` wait. */
struct requester {
    struct send *sends;
    struct tbr_sge *sges;
    uint8_t *inline_bytes;
    uint32_t head, next, tail, mask;
    uint32_t operations, reads, staged, atomics; /* pending */
    uint32_t announced, acknowledged, ack_cursor;
    uint32_t credit;   /* envelopes past the acknowledged ones that will find a receive */
    uint32_t in_doubt; /* those up to the last that may be refused, or that brings data */
    bool is_halted, has_asked, has_vouched;
    uint64_t deadline, fails_at;
};

struct responder {
    struct receive *claimed; /* with `has_claimed`, the receive that the next message fills */
    bool has_claimed;
    uint32_t served, acknowledged;
    unsigned fetches, abandoned; /* reads that are pending, and that were cancelled */
    bool has_fetched, is_deaf;
    bool has_enclosed_ack; /* envelopes can be cancelled, so the goodbye repeats it */
    bool is_vouched_for;   /* the next envelope's write came before the gate was barred */
    uint64_t deadline;
    uint64_t served_at; /* of the last request, until the caller posts */
    unsigned replies;   /* to how many requests in a row it has replied */
};

struct tbr_qp {
    tbr_device *device;
    tbr_pd *pd;
    tbr_cq *send_cq, *recv_cq;
    tbr_events *alarms;
    uint64_t tag;
    tbr_srq *receives, own_receives;
    struct list node, runnable_node, timed_node, waiting_node, crowded_node, replying_node;
    uint32_t number, type;
    struct tbr_qp_cap cap;
    struct tbr_qp_attr attr;
    bool signals_all;
    bool is_doomed; /* a full completion queue has lost one of its completions */

    /* From RTR on. */
    uint32_t generation;
    bool is_unreachable;
    struct qp_channel *channel; /* NULL while there is no connection */
    struct partner partner;
    struct requester requester;
    struct responder responder;
};

/* device.c */
void device_lock(tbr_device *device);
/* Does all the work that has become possible, and then unlocks. */
void device_unlock(tbr_device *device);
int refuse(int error, const char *why);
void *refuse_new(int error, const char *why);

/* progress.c */
struct tbr_request *device_request(tbr_device *device, tbr_connection *connection, uint8_t opcode,
                                   uint16_t channel, uint64_t user_data);
void device_submit(tbr_device *device);
void device_advance(tbr_device *device);
bool device_reap(tbr_device *device, unsigned flags);
void device_attend(tbr_device *device, bool drives);
void device_hand_back(tbr_device *device, bool wakes_thread);
void device_wake_by(tbr_device *device, uint64_t deadline);
void *device_serve(void *device);

/* events.c */
void events_raise(tbr_events *events, int type, uint64_t tag);
void events_join(tbr_events *events);
void events_leave(tbr_events *events, uint64_t tag);

/* memory.c */
unsigned rights_of(unsigned access);
/* Where the bytes are, or NULL if the domain does not allow this. They must not be empty. */
uint8_t *memory_of(const tbr_pd *pd, const struct tbr_sge *sge, bool for_writing);
bool list_is_uncached(const tbr_pd *pd, const struct tbr_sge *sges, uint32_t count);
uint64_t length_of(const struct tbr_sge *sges, uint32_t count);
bool list_is_usable(const tbr_pd *pd, const struct tbr_sge *sges, uint32_t count, bool for_writing);
/* The entries that the first `nbytes` fill, cut to size. Returns their count. */
uint32_t list_cut(const struct tbr_sge *sges, uint64_t nbytes, struct tbr_sge *cut);
/* Stores in order, after the first `skipped` bytes. The list must be usable. */
/* False if the memory refused. */
bool list_store(const tbr_pd *pd, const struct tbr_sge *sges, uint64_t skipped,
                const uint8_t *bytes, size_t nbytes);

/* cq.c */
int cq_take(tbr_cq *cq, uint32_t wanted, struct tbr_wc *completions);
void cq_add(tbr_cq *cq, tbr_qp *qp, struct tbr_wc completion, bool is_solicited);

/* qp.c */
void qp_schedule(tbr_qp *qp);
void qp_set_deadline(tbr_qp *qp, uint64_t *deadline, uint64_t delay_ns);
void qp_reset(tbr_qp *qp);
/* Moves it to ERR. The status tells the partner whether one of its requests is to blame. */
void qp_fail(tbr_qp *qp, uint8_t status);
/* Raises an asynchronous event, for a failure that no completion of its own shows. */
void qp_alarm_for(tbr_qp *qp, uint8_t status);

/* peers.c */
void peer_take_message_back(struct device_message *message);
void peer_take_arrival(struct qp_channel *channel, uint64_t status, uint64_t nbytes);
struct peer *peer_find(tbr_device *device, const uint8_t *gid);
struct device_message *message_new(uint16_t carrier, size_t nbytes);
/* Posts the message to the engine, and takes ownership of it. */
void peer_post(struct peer *peer, struct device_message *message, uint32_t generation,
               bool may_wait);
/* Returns where the message's bytes go, until the device submits. NULL if the peer was dropped. */
void *peer_send(struct peer *peer, uint16_t channel, uint32_t generation, size_t nbytes,
                bool may_wait);
void peer_abort(struct peer *peer, int status);
void peer_free(struct peer *peer);
void peers_lend_channel(tbr_qp *qp);
void qp_channel_advance(struct qp_channel *channel);

/* control.c */
void control_send(tbr_qp *qp, struct control control);
void control_greet(tbr_qp *qp, uint8_t flags);
bool control_take(struct peer *peer, const struct control *control);

/* requester.c */
int requester_post(tbr_qp *qp, const struct tbr_wr *wr);
/* The same, for any type of queue pair. The request is then the last in the queue. */
int requester_append(tbr_qp *qp, const struct tbr_wr *wr);
bool requester_has_room(const tbr_qp *qp);
void requester_advance(tbr_qp *qp);
bool requester_take_ack(tbr_qp *qp, uint32_t served, uint32_t receives, uint8_t status);
bool requester_is_sure_of(const tbr_qp *qp, const struct send *send);
void requester_lose_partner(tbr_qp *qp);
void requester_time_out(tbr_qp *qp);
void requester_take_completion(tbr_qp *qp, uint32_t index, uint64_t status, uint64_t value);
void requester_stop(tbr_qp *qp);
void requester_flush(tbr_qp *qp, bool reports);
bool requester_lose_key(tbr_qp *qp, uint32_t key);

/* issue.c */
void issue(tbr_qp *qp, struct send *send, uint32_t index);
bool send_is_usable(const tbr_qp *qp, const struct send *send);
/* Copies the last `nbytes` of its data. */
bool send_gather(const tbr_qp *qp, const struct send *send, uint8_t *target, size_t nbytes);
/* Starts the waiting small writes as one operation, if there are several. Returns how many. */
uint32_t issue_packed(tbr_qp *qp);

/* receives.c */
bool receives_init(tbr_srq *queue, tbr_pd *pd, uint32_t max_wr, uint32_t max_sge);
size_t receive_bytes(const tbr_srq *queue);
/* Gives the queue pair a receive, unless it has one. If there is none, it runs when one comes. */
bool receives_claim(tbr_qp *qp);
uint32_t receives_credit(const tbr_qp *qp);
void receives_complete(tbr_qp *qp, struct tbr_wc completion, bool is_solicited);
/* Ends the claimed receive, and all of a queue that is not shared. */
void receives_flush(tbr_qp *qp, bool reports);

/* responder.c */
enum reception { TAKEN, NOT_YET, MALFORMED };
enum reception responder_take(tbr_qp *qp, const uint8_t *bytes, size_t nbytes);
void responder_acknowledge(tbr_qp *qp, uint8_t status);
/* Returns false if the ack is worth keeping for the reply that the caller is expected to post. */
bool responder_acknowledge_if_due(tbr_qp *qp);
void responder_enclose_ack(tbr_qp *qp, struct envelope *envelope);
void responder_note_post(tbr_qp *qp);
void responder_take_completion(tbr_qp *qp, uint64_t status);
void responder_stop(tbr_qp *qp);
void responder_flush(tbr_qp *qp, bool reports);
bool responder_lose_key(tbr_qp *qp, uint32_t key);

/* datagrams.c */
/* Returns false if it must wait for room. */
bool datagram_send(tbr_qp *qp, struct send *send);
void datagram_sent(struct peer *peer);
enum reception datagram_take(struct peer *peer, const uint8_t *bytes, size_t nbytes);
/* Sends what has waited for this GID, or with no peer, drops it. */
void datagrams_release(tbr_device *device, const uint8_t *gid, struct peer *peer);
void datagrams_drop_all(tbr_device *device);

/* mailbox.c */
void mailboxes_close(tbr_device *device);
/* Returns whether any moved. */
bool mailboxes_advance(tbr_device *device);

static inline uint64_t engines_key(const tbr_pd *pd, uint32_t key)
{
    return (uint64_t)pd->number << 32 | key;
}

/* Adds with saturation, since an address that wraps must not reach the start of a region. */
static inline uint64_t address_plus(uint64_t address, uint64_t offset)
{
    return smaller(address, UINT64_MAX - offset) + offset;
}

/* The engine cancels by group. A queue pair's own requests use its generation, and its reads of
 * large sends use this, since the requester and the responder stop at different times. */
static inline uint32_t fetch_group(const tbr_qp *qp)
{
    return qp->generation - FIRST_GENERATION + 1;
}

static inline bool shares_receives(const tbr_qp *qp)
{
    return qp->receives != &qp->own_receives;
}

/* In RTR or RTS. */
static inline bool is_active(const tbr_qp *qp)
{
    return qp->attr.qp_state == TBR_QPS_RTR || qp->attr.qp_state == TBR_QPS_RTS;
}

static inline bool is_atomic(uint32_t opcode)
{
    return opcode == TBR_WR_ATOMIC_CMP_AND_SWP || opcode == TBR_WR_ATOMIC_FETCH_AND_ADD;
}

static inline bool is_send(uint32_t opcode)
{
    return opcode == TBR_WR_SEND || opcode == TBR_WR_SEND_WITH_IMM;
}

static inline struct send *send_at(const tbr_qp *qp, uint32_t count)
{
    return &qp->requester.sends[count & qp->requester.mask];
}

static inline bool may_be_packed(const struct send *send)
{
    return send->wr.opcode == TBR_WR_RDMA_WRITE && send->wr.num_sge == 1 &&
           send->nbytes - 1 < LARGEST_PACKED && !(send->wr.send_flags & TBR_SEND_FENCE);
}

/* Whether the next request is a read through private memory. Not a small one behind others. */
static inline bool is_staged(const tbr_qp *qp, const struct send *send)
{
    const struct requester *requester = &qp->requester;
    return send->wr.opcode == TBR_WR_RDMA_READ && send->nbytes - 1 < LARGEST_STAGED &&
           (send->nbytes > TBR_ONE_STRIPE || requester->reads || !requester->operations);
}

static inline bool consumes_receive(uint32_t opcode)
{
    return is_send(opcode) || opcode == TBR_WR_RDMA_WRITE_WITH_IMM;
}

/* What the responder's queue pair must allow. */
static inline unsigned access_needed(uint32_t opcode)
{
    return is_send(opcode)              ? 0
           : is_atomic(opcode)          ? TBR_ACCESS_REMOTE_ATOMIC
           : opcode == TBR_WR_RDMA_READ ? TBR_ACCESS_REMOTE_READ
                                        : TBR_ACCESS_REMOTE_WRITE;
}

#endif
