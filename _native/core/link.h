/* The state of a link, and the functions that work on one. */
#ifndef TBR_LINK_H
#define TBR_LINK_H

#include "core.h"
#include "wire.h"

/* Writes and messages load a rail outwards, reads inwards. */
enum direction { PUSH, PULL, DIRECTIONS };

/* Only the links of the best standing that a session has are given stripes. */
enum standing { IN_PLAN, IN_RESERVE, STALLED, GONE };

struct flow {
    struct list in_flight;
    uint64_t bytes, small_bytes; /* queued or in flight; the second is part of the first */
    uint64_t delivered, busy_ns; /* recent history, halved as it ages */
    uint64_t delivered_at, lifetime_bytes;
    double rate; /* bytes a nanosecond */
    /* Of all payload that goes the other way, whoever asked for it. */
    double oncoming_rate;
    uint64_t oncoming_bytes;
    bool is_widened; /* it is trying a larger window */
    double expected_rate;
};

/* A read or a ping that the peer waits for. */
struct answer {
    uint64_t sequence, key, offset;
    uint32_t nbytes;
    uint8_t type, attempt, flags, status;
    struct rows *rows;
};

/* A bounded queue of acks or answers. It grows as needed. What does not fit is dropped; the peer
 * asks again. */
struct fifo {
    uint8_t *entries;
    size_t first, count, capacity;
};

struct run_list {
    struct runs runs;
    size_t capacity;
    struct tbr_run entries[];
};

/* Whose memory a piece is. All NULL for a run of the link_tx's own buffer. */
struct piece_owner {
    struct op *op;
    const struct region *region;
    uint64_t read, key; /* with `region`: the sequence and the key of the read that it answers */
    struct extent extent;
    struct run_list *runs; /* if it does not lie together */
    uint8_t *copy;
    uint8_t *unsealed_header;
};

/* One batch of frames on its way into the rail. */
struct link_tx {
    uint8_t *buffer; /* headers and small payloads */
    size_t used, nbytes;
    struct piece pieces[MAX_PIECES];
    struct piece_owner owners[MAX_PIECES];
    unsigned first, count;
    bool busy;
};

struct stripe;

/* Where a frame's payload goes, or in `status`, why it goes nowhere. */
struct placement {
    uint8_t *target;
    int status;
    bool is_watched;         /* it lies behind a gate */
    bool is_indirect;        /* no rail can store it, as when it spans parts of `region` */
    const struct rows *rows; /* in the place of `target` */
    struct runs runs;        /* if a read or a receive has runs: those that take the payload */
    struct held *held;       /* it came early, and `target` lies in this */
    struct link **claim;     /* names this link as the stripe's one writer */
    const struct region *region;
    struct message *message;
    const struct stripe *read;
};

/* Frames on their way out of the rail. */
struct link_rx {
    uint8_t *buffer;
    size_t capacity, start, end, lookahead;
    size_t shortfall; /* of the frame that the buffer must hold whole */
    /* While `remaining` is not 0, a payload is going straight to its place. */
    struct frame frame;
    struct placement placement;
    size_t remaining;
    uint8_t *stage;        /* with `is_staged`, it goes here first */
    struct space arriving; /* where the read in progress puts it */
    uint8_t *destination;  /* where link_digest is to store the stage, if it lies together */
    enum { UNSTORED, STORED, STORE_REFUSED } outcome;
    struct rows *rows; /* the last that came, for the stripe with this sequence */
    uint64_t rows_sequence;
    struct held *due; /* their turn has come */
    struct held *storing;
    struct placement storing_place;
    uint32_t crc;
    bool spoiled, busy, is_staged;
};

struct link {
    struct session *session;
    struct link_traits traits;
    uint64_t stripe_bytes, window_bytes;
    enum standing standing;

    struct list queued;
    unsigned queued_count;
    unsigned ring_load; /* frames that the stripes in flight may take of either ring */
    uint64_t queued_bytes, stripes_sent, stripes_served;
    struct flow flows[DIRECTIONS];
    struct fifo acks, answers;
    size_t queued_offsets; /* of the rows of `answers` */
    unsigned delayed_acks, turn;
    bool acks_due;
    struct link_tx tx;
    struct link_rx rx;

    uint64_t surveyed_at;
    uint64_t rtt, delay; /* of a small stripe on an idle rail, and of any stripe */
    uint64_t answered_at, pinged_at, ping_awaited_since, stalled_at, parted_at;
    unsigned probes; /* pings since anything arrived */
    bool ping_due, stalled, silent;
    bool parting, bye_due, bye_received, removed, failed;
    enum bye_reason bye_reason;
    struct tbr_rail_stats stats;
};

static inline bool link_scatters(const struct link *link, uint64_t row_bytes)
{
    return link->traits.least_row_bytes && row_bytes >= link->traits.least_row_bytes;
}

/* link.c */
void links_rank(struct session *session);
bool link_is_usable(const struct link *link);
enum bye_reason bye_reason_of(int end_status);
void link_part(struct link *link, enum bye_reason reason);
void link_take_bye(struct link *link, const struct frame *frame);

/* pacing.c */
unsigned pacing_ring_frames(const struct link *link, uint64_t nbytes);
bool pacing_fits_ring(const struct link *link, uint64_t nbytes);
uint64_t pacing_ring_bytes(const struct link *link);
bool pacing_has_room(const struct link *link, enum direction direction);
struct link *pacing_quickest(const struct session *session, enum direction direction,
                             uint64_t nbytes, bool needs_room);
struct link *pacing_next_in_chain(const struct session *session, const struct stripe *last,
                                  uint64_t nbytes);
uint64_t pacing_finish_ns(const struct link *link, enum direction direction, uint64_t nbytes);
uint64_t pacing_share(const struct link *link, enum direction direction);
void pacing_delivered(struct link *link, const struct stripe *stripe);
void pacing_survey(struct link *link);
void pacing_wasted(struct link *link, enum direction direction, uint64_t busy_ns);
void pacing_round_trip(struct link *link, uint64_t sample_ns);

/* liveness.c */
void liveness_expect_answer(struct session *session);
void liveness_note_round_trip(struct session *session);
void liveness_answered(struct link *link);
void liveness_take_pong(struct link *link, const struct frame *frame);

/* transmit.c */
void link_acknowledge(struct link *link, const struct frame *frame, int status, uint64_t value);
void link_answer(struct link *link, const struct frame *frame, int status);
void link_drop_answers(struct link *link);

/* run_list.c. The list is NULL at first. False if memory ran out. */
bool run_list_add(struct run_list **list, void *memory, size_t nbytes);
bool run_list_add_space(struct run_list **list, const struct space *space);

/* link_tx.c */
bool link_tx_init(struct link_tx *tx);
void link_tx_destroy(struct link *link);
bool link_tx_has_room(const struct link *link);
/* False, with nothing added, if the payload's memory refused. */
bool link_tx_add(struct link *link, struct frame frame, const uint8_t *payload,
                 struct piece_owner owner);
void link_tx_detach(struct link *link, const struct op *op, const struct region *region);
bool link_tx_detach_read(struct link *link, uint64_t sequence);
void link_tx_detach_gate(struct link *link, uint32_t gate);
void link_tx_detach_all(struct link *link);

/* link_rx.c */
bool link_rx_init(struct link_rx *rx);
void link_rx_divert(struct link *link);
bool placement_claim(struct link *link, const struct frame *frame, struct link **claim,
                     struct placement *placement);
void placement_release(struct placement *placement);

#endif
