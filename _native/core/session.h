/* The state of a session, and what the core's files ask of each other. */
#ifndef TBR_SESSION_H
#define TBR_SESSION_H

#include "core.h"
#include "link.h"
#include "spares.h"
#include "user_memory.h"
#include "util/table.h"
#include "wire.h"

/* Operations up to SMALL_OPERATION are one stripe. No rail is given less than LEAST_SHARE of a
 * larger one. Beyond LARGEST_CHAINED, a round trip costs less than holding the stripes would.
 * ACTIVE_LIMIT bounds the search for overlaps. */
#ifndef SMALL_LIMITS
#define SMALL_OPERATION (32 * KIB)
#define LEAST_SHARE (16 * KIB)
#define LARGEST_CHAINED ((uint64_t)TBR_ORDERED_BYTES)
#define ACTIVE_LIMIT 512
#else
#define SMALL_OPERATION UINT64_C(160)
#define LEAST_SHARE UINT64_C(64)
#define LARGEST_CHAINED UINT64_C(640)
#define ACTIVE_LIMIT 8
#endif

/* Twice the window, so that a stripe's predecessor is remembered as long as the stripe is. */
#define RECEIPTS (2 * STRIPE_WINDOW)

/* By powers of two, for all the messages that credit can cover. */
#define SIZE_CLASSES 23
_Static_assert(LANE_CREDIT_BYTES >> SIZE_CLASSES == 0, "each has a class");

/* A stripe of ours that the peer has not finally answered. */
struct stripe {
    struct frame frame; /* its sequence is 0 when the entry is free */
    struct list node;
    struct op *op;        /* NULL for credit, grants and closing */
    struct link *link;    /* NULL while there is none, or while the peer holds it */
    struct link *writer;  /* the link that is storing a read's answer */
    uint8_t *data;        /* where its bytes begin */
    struct runs runs;     /* of an operation that has runs: those that hold its bytes */
    uint64_t cursor;      /* its place in the operation */
    const uint64_t *rows; /* with FLAG_ROWS */
    uint64_t since;       /* when it was given to its link */
    uint64_t position;    /* among the stripes sent on its link; 0 while it is queued */
    uint32_t nbytes, row_count;
    bool is_small, led_the_way, is_due, was_resent;
    /* An answer that overtook its predecessor's is kept until then, on a list of that stripe's. */
    bool is_answered;
    uint8_t status;
    uint64_t value;
    struct stripe *answered_successors, *next_answered;
};

/* One of the peer's stripes that came before its predecessor was carried out. */
struct held {
    struct session *session;
    struct held *next;
    struct frame frame;
    uint8_t payload[];
};

/* What became of one of the peer's stripes. */
struct receipt {
    uint64_t sequence, value;
    struct link *writer;
    struct held *successors; /* those that wait for a stripe with this entry */
    uint8_t status, attempt; /* the second is that of a read */
    bool done, is_held;
    bool chain_has_failed; /* at this stripe or before it */
};

struct credit {
    uint64_t bytes, messages;
};

/* The sending half of a lane. */
struct send_queue {
    struct list waiting;
    struct op *offered; /* a message that goes without credit; it holds back the later ones */
    uint64_t next_number;
    struct credit used;
};

struct message {
    uint64_t number, size, landed;
    uint64_t seams; /* sums to 0 if the stripes tile the message exactly */
    uint8_t *data;
    struct op *receive; /* set while it goes into that one's `local`, which is `data`, or runs */
    unsigned writers;
    bool charged, whole, dropped;
    bool is_refused; /* by memory at either end, which its receive is told */
};

/* The receiving half of a lane. */
struct receive_queue {
    uint32_t lane;
    uint64_t next_number;
    struct list receives;
    struct credit buffered, owed; /* `owed` is the part of `buffered` that was received */
    struct {
        uint64_t number, size, id;
        bool open, grant_due;
    } offer;
    struct list owing_node, due_node;
};

struct channel {
    struct session *session;
    uint32_t number;
    uint64_t next_index;
    struct list waiting; /* memory operations that have not started */
    /* Started memory operations. The peer itself keeps the chained ones in order. */
    struct list chained, loose;
    unsigned active, loose_writers;
    unsigned halts;       /* refusals that the host has yet to resume after */
    uint64_t chain_end;   /* the sequence of the last chained stripe */
    bool chain_is_spread; /* over several links */
    struct list bulk[DIRECTIONS];
    struct list bulk_nodes[DIRECTIONS], runnable_node;
    struct send_queue send_queues[LANE_KINDS];
    struct receive_queue receive_queues[LANE_KINDS];
};

struct session {
    struct session_host host;
    uint64_t now, seed, timeout;
    uint64_t heard_at, progress_at, deadline, event_at;
    /* The round trips that links have made while this stripe stayed the oldest. */
    struct {
        uint64_t sequence, first_at, last_at;
        unsigned count;
    } futile;
    int end_status;
    bool closing, close_sent, close_acknowledged, peer_is_closing, peer_closed, finished, has_event,
        measured;
    bool defers_acks;
    bool excused;       /* the last tick came late, and judged nothing */
    bool has_met_fault; /* so all memory is probed before a rail loads it */

    struct link *links[TBR_MAX_RAILS];
    unsigned link_count;
    enum standing best_standing;

    struct spares spares;
    uint64_t trimmed_at;
    struct table channels, messages, gates;
    struct channel *recent_channel;
    const struct region *recent_region;
    uint64_t recent_key;
    unsigned recent_rights;
    struct list live;             /* operations that have not ended, receives excepted */
    struct list runnable;         /* channels that may be able to start something */
    struct list owing;            /* receive queues with credit to return */
    struct list due;              /* receive queues that must tell the peer something now */
    struct list unassigned;       /* stripes that wait for a link */
    struct list held_by_peer;     /* stripes that wait there for their turn */
    struct list bulk[DIRECTIONS]; /* channels that take turns to be cut into stripes */
    uint64_t backlog[DIRECTIONS]; /* their bytes */
    struct credit used[LANE_KINDS], buffered[LANE_KINDS];
    struct receive_queue *may_return_credit;
    uint64_t open_offers, messages_landed;
    struct list starved[LANE_KINDS][SIZE_CLASSES]; /* offers that lack only the session's credit */

    /* What the peer might have to hold of ours, and what we hold of the peer's. */
    uint64_t holdable_bytes, holding_bytes;
    uint64_t oldest_sequence, next_sequence;
    struct stripe stripes[STRIPE_WINDOW];
    struct receipt receipts[RECEIPTS];
};

/* Whether an attempt to start an operation did, or what it waits for. */
enum start { STARTED, AWAITS_ITS_CHANNEL, AWAITS_ROOM };

static inline struct extent extent_of(const struct op *op, const struct region *region)
{
    if (region)
        return (struct extent){region, region->memory, region->nbytes};
    return op ? (struct extent){op, op->request.local, op->request.nbytes} : (struct extent){0};
}

/* An operation's local bytes from `cursor` on. They begin at `data`, and lie in `runs`, if any. */
static inline struct space space_in(const struct op *op, const struct runs *runs, uint8_t *data,
                                    uint64_t cursor, size_t nbytes)
{
    struct space space = {.data = data, .nbytes = nbytes};
    if (runs->count)
        space.extent = (struct extent){op, runs->first->memory, runs->first->end - runs->start};
    else
        space.extent = extent_of(op, NULL);
    if (runs->count > 1) {
        space.runs = runs;
        space.skipped = cursor;
    }
    return space;
}

/* The stripe's local bytes. */
static inline struct space space_of(const struct stripe *stripe)
{
    return space_in(stripe->op, &stripe->runs, stripe->data, stripe->cursor, stripe->nbytes);
}

/* The runs of a receive's buffer. There are none if it lies together. */
static inline struct runs runs_of_receive(const struct op *receive)
{
    return (struct runs){receive->request.runs, 0, receive->run};
}

static inline struct receipt *receipt_of(struct session *session, uint64_t sequence)
{
    return &session->receipts[sequence % RECEIPTS];
}

/* Whether no link is reading or writing. For assertions. */
static inline bool session_is_quiet(const struct session *session)
{
    for (unsigned at = 0; at < session->link_count; at++)
        if (session->links[at]->tx.busy || session->links[at]->rx.busy)
            return false;
    return true;
}

/* session.c */
struct channel *session_channel(struct session *session, uint32_t number);
void session_enter(struct session *session, uint64_t now);
void session_advance(struct session *session);

/* op.c */
void op_report(struct session *session, struct op *op);
void op_enlist(struct op *op, struct channel *channel, struct list *queue);
void op_let_go(struct session *session, struct op *op);
void op_stripe_settled(struct op *op, const struct frame *frame, int status, uint64_t value);
void op_go_on(struct op *op);
uint64_t op_settled_bytes(const struct op *op);
static inline uint64_t op_allowance(const struct op *op)
{
    return op->request.pace ? op->request.pace->allowed : UINT64_MAX;
}
void op_abandon(struct op *op, int status);
void op_end(struct op *op);

/* order.c */
void channel_init(struct channel *channel, struct session *session, uint32_t number);
void channel_schedule(struct channel *channel);
bool channel_advance(struct channel *channel);
void channel_retire(struct channel *channel, struct op *op);
bool channel_has_earlier(const struct channel *channel, const struct op *op, bool chained_too);

/* send_queue.c */
enum start send_queue_start(struct channel *channel, enum lane_kind kind);
void send_queue_message_settled(struct op *op);
bool send_queue_take_grant(struct channel *channel, const struct frame *frame);
bool send_queue_take_credit(struct channel *channel, const struct frame *frame);
uint32_t op_lane(const struct op *op);

/* receive_queue.c */
void receive_queue_post(struct channel *channel, struct op *op);
int64_t receive_queue_take(struct channel *channel, uint8_t *target, uint64_t room);
void receive_queue_cancel(struct op *op);
bool receive_queue_is_filling(const struct op *op);
void receive_queue_deliver(struct session *session, struct receive_queue *queue);
struct message *receive_queue_admit(struct session *session, struct receive_queue *queue,
                                    const struct frame *frame);
void receive_queue_landed(struct session *session, struct receive_queue *queue,
                          struct message *message, const struct frame *frame);
void message_refuse(struct message *message);
bool receive_queue_take_offer(struct session *session, struct receive_queue *queue,
                              const struct frame *frame);
bool receive_queue_take_drop(struct session *session, struct receive_queue *queue,
                             const struct frame *frame);
void receive_queues_send_due(struct session *session);
void receive_queues_add_credit(struct session *session);
void receive_queues_wake(struct session *session);
void message_free(void *message);

/* stripe.c */
bool stripes_have_room(const struct session *session, bool for_bulk);
bool stripes_may_chain(const struct session *session, uint64_t count, uint64_t nbytes);
struct stripe *stripe_find(struct session *session, uint64_t sequence);
struct stripe *stripe_new(struct session *session, struct op *op, enum frame_type type);
/* Its bytes on a rail, in whichever direction carries more of them. */
uint64_t stripe_cost(const struct stripe *stripe);
enum direction stripe_direction(const struct stripe *stripe);
void stripe_assign(struct stripe *stripe, struct link *link);
void stripe_dispatch(struct session *session, struct stripe *stripe);
void stripe_settle(struct session *session, struct stripe *stripe, int status, uint64_t value);
void stripe_retire_read(struct session *session, struct stripe *stripe, int status);
void stripe_answered(struct link *link, struct stripe *stripe, uint8_t attempt, int status,
                     uint64_t value);
void stripes_lost_before(struct link *link, enum direction direction, uint64_t position);
void stripes_evacuate(struct link *link);
void stripes_reassign(struct session *session);
void stripes_watch_held(struct session *session);

/* cutting.c */
bool op_is_small(const struct op *op);
enum direction op_direction(const struct op *op);
struct stripe *cut_now(struct op *op, uint64_t nbytes, struct link *link,
                       const struct stripe *after);
void cut_in_turn(struct op *op);
void cut_no_more(struct op *op);
struct stripe *cut_next(struct link *link, enum direction direction, uint64_t nbytes);

/* access.c */
int region_locate(struct session *session, uint64_t key, uint64_t offset, uint64_t nbytes,
                  uint64_t reach, unsigned right, struct placement *placement);
bool write_spans_parts(struct session *session, const struct frame *frame);
void gate_bar(struct session *session, uint64_t key);

/* parts.c */
int parts_locate(uint64_t address, uint64_t nbytes, struct placement *placement);
bool parts_scatter(const struct region *whole, uint64_t address, const uint8_t *bytes,
                   size_t nbytes);
bool parts_list(const struct region *whole, uint64_t address, size_t nbytes,
                struct run_list **list);

/* holding.c */
struct held *held_new(struct session *session, const struct frame *frame);
void held_free(struct held *held);
void held_keep(struct held *held);
void held_release(struct session *session, uint64_t sequence, struct held **due);
void held_free_all(struct session *session);

/* rows.c */
void rows_take(struct link *link, const struct frame *frame, const uint8_t *payload);
bool rows_go_direct(struct link *link, const struct frame *frame);
int rows_place(struct link *link, const struct frame *frame, struct placement *placement);
int rows_keep(struct link *link, const struct frame *frame, struct rows **kept);
void rows_free_kept(struct link *link, struct rows *rows);

/* target.c */
/* Ends the session of a peer that broke the protocol, and returns a status for its stripe. */
int target_reject(struct session *session);
bool target_read_is_over(struct session *session, uint64_t sequence);
void target_place(struct link *link, const struct frame *frame, struct placement *placement);
void target_finish(struct link *link, const struct frame *frame, struct placement *placement,
                   const uint8_t *payload);

#endif
