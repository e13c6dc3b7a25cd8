/* The protocol core, as its host sees it. It does no I/O, reads no clock and takes no lock.
 *
 * A session is one end of a connection; a link is its view of one rail. The host calls one function
 * at a time, except for those marked "unlocked", which may run beside any call on other links or on
 * the link's other direction. A session is "quiet" when no link is between link_fill and link_sent,
 * or between link_expect and link_received. */
#ifndef TBR_CORE_H
#define TBR_CORE_H

#include <assert.h>
#include <stdatomic.h>

#include "aiotbrdma.h"
#include "piece.h"
#include "util/list.h"
#include "util/numbers.h"

struct session;
struct link;

struct region {
    uint64_t key;
    uint8_t *memory;
    uint64_t nbytes, origin;
    unsigned rights;
    /* With TBR_IN_PARTS: in order of their origins, and apart. */
    struct region **parts;
    size_t part_count;
};

/* How many of the parts end at or before this address. */
size_t parts_before(const struct region *whole, uint64_t address);

/* One that is paused has gone as far as its pace allows. */
enum op_state { OP_NEW, OP_WAITING, OP_OFFERED, OP_CUTTING, OP_PAUSED, OP_CUT, OP_ENDED };

/* An operation. The host reads `request`, and once it is reported, `status` and `value`. */
struct op {
    struct tbr_request request;
    int status;
    uint64_t value;
    void *queue; /* these two are the host's */
    struct list report_node;
    bool reported;

    atomic_uint owners; /* the host and the core: a cancelled operation outlives its report */
    enum op_state state;
    struct channel *channel;
    struct list queue_node, active_node, live_node;
    uint64_t index;     /* posting order within the channel */
    uint64_t low, high; /* the remote bytes that it may touch */
    uint64_t cursor;    /* bytes cut into stripes */
    uint64_t run;       /* at or before the cursor; for a receive, how many it has */
    uint64_t missing;   /* stripes of a message that have not landed */
    unsigned unsettled; /* stripes without a final answer */
    unsigned holds;     /* reasons to delay the report of an operation that has ended */
    bool chained, has_waited, charged, dropping, is_notification, has_halted;
    uint64_t number;    /* of a message in its lane, or of a chained operation's last stripe */
    struct op *partner; /* a write and its notification */
    uint64_t body[4];   /* an atomic's operands, or a struct tbr_notification */
};

#define GUARD_BYTES (64 * KIB)

struct session_host {
    void *context;
    /* NULL if the key is unknown or not this session's. Valid until session_forget_region. */
    const struct region *(*find_region)(void *context, uint64_t key);
    /* The operation's buffer is free, and its status final. */
    void (*report)(void *context, struct op *op);
    /* Keeps other sessions from modifying the GUARD_BYTES around an address, or lets them again. */
    void (*guard)(void *context, const void *address, bool held);
};

struct link_traits {
    struct tbr_rail_options options;
    uint64_t handicap_ns; /* added to the round trip when rails compete for a small operation */
    bool lossy;           /* the rail damages and loses bytes, and cannot be redialled */
    /* It stores rows of this width and more straight to their places. 0 if it cannot. */
    unsigned least_row_bytes;
    /* If not 0, it is a DMA ring of this many frames, which must hold all that is in flight. What
     * does not fit stays in the sender's ring if the receiver dies, and can hang the controller. */
    unsigned ring_frames;
};

/* ---- Operations ---- */

static inline bool opcode_receives(unsigned opcode)
{
    return opcode == TBR_RECEIVE || opcode == TBR_RECEIVE_NOTIFICATION;
}

struct op *op_new(const struct tbr_request *request);
/* Makes a new operation of one that only the host owns, or else releases that and returns NULL. */
struct op *op_renew(struct op *op, const struct tbr_request *request);
void op_release(struct op *op);
/* Whether rails may hold the operation's buffer, so that cancelling needs a quiet session. */
bool op_is_moving(const struct op *op);

/* ---- Sessions ---- */

struct session *session_new(const struct session_host *host, uint64_t timeout_ns, uint64_t seed,
                            uint64_t now);
/* The session must be finished, and have no links. */
void session_free(struct session *session);
void session_post(struct session *session, struct op *op, uint64_t now);
/* As tbr_take_message. */
int64_t session_take_message(struct session *session, uint32_t channel, uint8_t *target,
                             uint64_t room);
/* Cancels the operation, and reports it before it returns. */
void session_cancel(struct session *session, struct op *op, uint64_t now);
/* Drops the cached region, since a key that it has used may now lead to another. */
void session_forget_lookup(struct session *session);
/* Whether a read or write in progress touches the region. It can be forgotten only if none does. */
bool session_is_moving_region(const struct session *session, const struct region *region);
void session_forget_region(struct session *session, const struct region *region);
/* The session must be quiet for these two. */
int64_t session_pace(struct session *session, struct tbr_pace *pace, uint64_t allowed,
                     uint64_t now);
void session_fail_paced(struct session *session, struct tbr_pace *pace, uint64_t now);
void session_cancel_group(struct session *session, uint32_t group, uint64_t now);
void session_remove_gate(struct session *session, uint32_t gate);
bool session_open_gate(struct session *session, uint32_t gate, uint32_t domain, unsigned rights);
bool session_gate_is_open(const struct session *session, uint32_t gate);
int session_store(struct session *session, uint64_t key, uint64_t offset, const uint8_t *bytes,
                  size_t nbytes);
/* As tbr_resume. */
void session_resume(struct session *session, uint32_t channel, uint64_t now);
void session_close(struct session *session, uint64_t now);
/* Decides that the session ends, unless that is decided already. */
void session_fail(struct session *session, int status);
/* TBR_OK, or why the session ends. The host then starts no I/O until session_finish. */
int session_end_status(const struct session *session);
/* Fails what is left, and has the links say goodbye. The session must be quiet. */
void session_finish(struct session *session, uint64_t now);
bool session_finished(const struct session *session);
void session_tick(struct session *session, uint64_t now);
/* When session_tick is next due. */
uint64_t session_deadline(const struct session *session);
/* Whether rails changed state or rate since the last call. */
bool session_take_event(struct session *session);
/* Payload bytes that are in flight or ready to go, in either direction. */
uint64_t session_load(const struct session *session);
uint64_t session_messages_waiting(const struct session *session);
/* How many have ever arrived whole. */
uint64_t session_messages_landed(const struct session *session);
unsigned session_usable_links(const struct session *session);
/* The round trip of the quickest usable link. 0 if none has been measured. */
uint64_t session_round_trip(const struct session *session);
/* While true, acknowledgements leave only with other output. */
void session_defer_acks(struct session *session, bool defers);

/* ---- Links ---- */

struct link *link_new(struct session *session, const struct link_traits *traits, uint64_t now);
/* Moves the link's stripes to the others. It must have no I/O in progress. */
void link_free(struct link *link, uint64_t now);
void link_plan(struct link *link, uint64_t stripe_bytes, uint64_t window_bytes);
void link_leave(struct link *link, uint64_t now);
void link_fail(struct link *link, int error);
/* Whether the host should close the rail and call link_free. */
bool link_is_done(const struct link *link);
void link_stats(const struct link *link, struct tbr_rail_stats *stats);
/* How many of the peer's stripes have arrived on this link. */
uint64_t link_stripes_served(const struct link *link);

bool link_has_output(const struct link *link);
bool link_has_only_acks(const struct link *link);
/* Whether the output is so little, and an answer so near, that it may wait for more. */
bool link_output_can_wait(const struct link *link);
/* The link must have output. If this returns true, link_seal and link_sent must follow. */
bool link_fill(struct link *link, uint64_t now);
/* Unlocked. Computes checksums, and returns what the rail should write. NULL is a fault. */
const struct piece *link_seal(struct link *link, unsigned *count);
/* Returns whether the rail took everything. */
bool link_sent(struct link *link, size_t nbytes, uint64_t now);

/* Says where the rail's next bytes go, in one or two parts. link_received must follow. */
unsigned link_expect(struct link *link, struct space spaces[2]);
/* Unlocked. Checksums the bytes that were read, and stores a payload that had to pass that first.
 * `spoiled` ones are not what the peer meant. */
void link_digest(struct link *link, size_t nbytes, bool spoiled);
/* The rail could not store what link_expect asked for, or load what link_seal returned. */
void link_meet_fault(struct link *link, bool in_storing);
void link_received(struct link *link, size_t nbytes, uint64_t now);
/* Replaces link_received while a device still fills the first space. link_expect has the rest. */
void link_received_part(struct link *link, size_t nbytes, uint64_t now);
/* What was received may have made large held stripes due. After link_received, call these three
 * until the first returns false. The second is unlocked, like a read. */
bool link_place_held(struct link *link);
void link_store_held(struct link *link);
void link_finish_held(struct link *link);

#endif
