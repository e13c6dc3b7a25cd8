/* Two sessions of the real core, the rails between them, and a record of all that they were asked
 * to do. One seed decides everything, so it replays a failure. */
#ifndef TBR_WORLD_H
#define TBR_WORLD_H

#include "../check.h"
#include "core/core.h"
#include "core/wire.h"

enum {
    RAILS = 4,
    CHANNELS = 3,
    /* Each channel works on a region of its own. The last one's may be closed under traffic. */
    FRAGILE = CHANNELS - 1,
    REGION_BYTES = 1024,
    MAX_RECORDS = 64,
    MAX_ROWS = 6,
    MAX_MESSAGE = 3000,
    PIPE_BYTES = 8192,
    /* Fills memory that the core has given back. It must never be read, nor stored to. */
    POISON = 0xee,
    OWNERS_STORE = 100, /* not an operation: the target changes its own memory */
};

struct record {
    struct tbr_request request;
    struct op *op; /* until it is reported */
    bool reported, cancelled, delivered, is_refusable;
    bool follows_refusal; /* and was posted before the application knew of that */
    bool is_unanswered;   /* it was refused, and the application has yet to resume its channel */
    int status;
    uint64_t value, rows[MAX_ROWS];
    struct tbr_run runs[MAX_ROWS];
    uint8_t buffer[MAX_MESSAGE], data[MAX_MESSAGE];
    /* The target's memory when the operation was seen to be done, and how many were posted then. */
    struct sighting {
        unsigned posted;
        uint8_t memory[REGION_BYTES];
    } at_report, at_delivery;
};

/* One channel in one direction. */
struct stream {
    struct record records[MAX_RECORDS];
    unsigned posted, next_delivery[LANE_KINDS];
    struct region region;
    _Alignas(8) uint8_t memory[REGION_BYTES];
    uint8_t initial[REGION_BYTES];
    bool closed;
    /* The owner has freed the memory, and kept the region, as one may on a card. */
    bool is_freed;
    uint8_t kept[REGION_BYTES];
    struct receiver {
        struct op *op;
        uint8_t buffer[MAX_MESSAGE];
        uint64_t needed;
        bool finished;
    } receivers[LANE_KINDS];
};

struct side {
    struct session *session;
    struct stream streams[CHANNELS]; /* what this side posts */
    struct op *reported[CHANNELS * (MAX_RECORDS + LANE_KINDS)];
    unsigned reported_count;
};

struct pipe {
    uint8_t bytes[2 * PIPE_BYTES];
    size_t count, visible;
    uint64_t release_at;
};

struct end {
    struct link *link;
    struct pipe out;
    bool writing, reading;
    struct space spaces[2];
    unsigned space_count;
    uint64_t learns_of_cut_at;
};

struct rail {
    struct end ends[2];
    unsigned ring_frames;
    bool lossy, scatters, checksum, is_cut;
    uint64_t delay, capacity, damage_odds, returns_at;
};

struct world {
    uint64_t now;
    bool has_faults, is_ending, was_aborted, memory_refuses;
    /* Long chains of fenced writes fill the room where stripes wait for their predecessors. */
    bool only_chains;
    /* Reads alone, of memory that is freed as soon as they have ended. */
    bool only_reads;
    bool halts; /* operations have TBR_HALTS */
    struct side sides[2];
    struct rail rails[RAILS];
    unsigned rail_count;
    uint64_t fault_odds, fence_odds, rows_odds;
};

extern struct world world;

/* rails.c */
void rails_init(void);
/* Returns whether anything could move. Otherwise it lowers `next` to when something can. */
bool rails_step(uint64_t *next);
void rails_quiesce(unsigned side);
bool rails_are_gone(void);

/* workload.c */
void workload_init(unsigned side);
void workload_act(unsigned side);
bool workload_receive(unsigned side, bool eagerly);
void workload_reap(unsigned side);
bool workload_is_done(unsigned side);
void workload_restore(struct stream *stream);

/* model.c */
void model_sight(const struct stream *stream, struct sighting *sighting);
void model_deliver(struct stream *stream, enum lane_kind kind, const uint8_t *body, uint64_t size);
void model_check(const struct stream *stream);
bool is_poisoned(const uint8_t *bytes, size_t nbytes);

#endif
