/* The engine of aiotbrdma: one-sided operations and messages, striped over rails.
 *
 * One thread at a time may set up an engine's connections and rails, or change one region.
 * Operations go through queues, each of which has one thread at a time, "its caller". The engine's
 * own threads do the rest. This header is also the cffi declaration, so it holds plain C only. */
#ifndef AIOTBRDMA_H
#define AIOTBRDMA_H

#include <stdbool.h>
#include <stdint.h>

typedef struct tbr_engine tbr_engine;
typedef struct tbr_queue tbr_queue;
typedef struct tbr_connection tbr_connection;
typedef struct tbr_rail tbr_rail;

enum tbr_limit {
    TBR_PROTOCOL_VERSION = 3,
    TBR_MAX_RAILS = 32,
    TBR_CHANNELS = 131072,
    TBR_MIN_STRIPE = 4096,
    TBR_MAX_STRIPE = 1048576,
    TBR_ONE_STRIPE = 16384, /* an operation of up to this size is never cut */
    TBR_ORDERED_BYTES =
        1048576, /* the stripes of a fenced write of up to this size land in order */
    TBR_RING_ENTRIES = 1024,
    TBR_SHM_BYTES = 2113536,
    TBR_VERBS_POOL_BYTES = 1572864
};

/* Values up to TBR_CANCELLED also travel on the wire. Those left free there are refusals too. */
enum tbr_status {
    TBR_OK = 0,
    TBR_NO_REGION = 1,
    TBR_NO_RIGHT = 2,
    TBR_OUT_OF_RANGE = 3,
    TBR_MISALIGNED = 4,
    TBR_UNSUPPORTED = 5,
    TBR_FAULT = 6, /* memory at either end refused an access, as a file on a full disk does */
    TBR_CANCELLED = 15,
    TBR_TOO_BIG = 16, /* the message stays; the completion's value is its size */
    TBR_CLOSED = 17,
    TBR_ABORTED = 18,
    TBR_PEER_ABORTED = 19,
    TBR_PEER_LOST = 20,
    TBR_PEER_FAULTY = 21,
    TBR_NO_MEMORY = 22,
    TBR_INVALID = 23,
    TBR_NO_PROGRESS = 24, /* rails connect, but what is sent on them never arrives */
    TBR_DEADLOCK = 25,    /* both ends closed, and waited for each other to receive */
    TBR_EVENT = 26        /* no operation ended: the connection tagged user_data has changed */
};

/* ---- Engines ---- */

/* Returns NULL and sets errno on failure. Threads start as they are needed. */
tbr_engine *tbr_engine_new(unsigned max_threads);
/* Aborts all connections and frees all queues. Afterwards no memory of the caller's is touched. */
void tbr_engine_free(tbr_engine *engine);

/* Any thread may call these two. A queue is freed only when all its operations have completed. */
tbr_queue *tbr_queue_new(tbr_engine *engine);
void tbr_queue_free(tbr_queue *queue);
/* Readable when completions wait, or may. Cleared by tbr_poll with TBR_POLL_WOKEN. */
int tbr_queue_fd(tbr_queue *queue);
/* Ends a sleep of its caller's, or the next one. Any thread may call it. */
void tbr_queue_wake(tbr_queue *queue);
/* While true, the caller does nothing but post and poll. So it also moves the bulk of a connection
 * that has one rail, which otherwise the engine's threads do. */
void tbr_queue_drive_bulk(tbr_queue *queue, bool drives);

/* Memory that peers on this host can map, and so copy from fastest. NULL if there is none left. */
void *tbr_memory_new(uint64_t nbytes);
void tbr_memory_free(void *memory);
/* What a peer needs to map it. */
void tbr_memory_identify(const void *memory, int *fd, uint64_t *inode);
/* Whether it has a rail of shared memory, not encrypted. */
bool tbr_connection_is_local(tbr_connection *connection);
/* Maps such a peer's memory for reading, until munmap. NULL if we may not, or it has none such. */
const void *tbr_map_peer_memory(tbr_connection *connection, int fd, uint64_t inode,
                                uint64_t *nbytes);

struct tbr_axis {
    int64_t length, target_stride, source_stride;
};

/* Copies between two arrays of one shape, with one axis at least. False if the memory refused. */
bool tbr_copy_strided(uintptr_t target, uintptr_t source, const struct tbr_axis *axes,
                      unsigned count, uint64_t item_bytes);

/* Makes the process exit with 1 where it would have with 0. */
void tbr_fail_at_exit(void);

/* Many builds of Python lack these two calls. Each returns a descriptor, or -1 and sets errno. */
/* Memory as a file, which cannot shrink. */
int tbr_memory_file(const char *name, uint64_t nbytes);
/* Readable once the process has ended. */
int tbr_process_fd(int pid);

/* ---- Regions ---- */

enum tbr_right {
    TBR_MAY_READ = 1,
    TBR_MAY_WRITE = 2,
    TBR_MAY_MODIFY = 4,
    TBR_BEHIND_GATES = 8, /* peers cannot use its key, which is domain << 32 | short key */
    TBR_IN_PARTS = 16,    /* it has no memory but what tbr_map gives it */
    TBR_IS_UNCACHED = 32  /* as TBR_UNCACHED */
};

/* One of several buffers that count as one. None is empty, so each ends later than the last. */
struct tbr_run {
    void *memory;
    uint64_t end; /* its size, and those of all before it */
};

/* Peers address the first byte as `origin`. With `only`, no other connection has access. Such a
 * region, under a key with the top bit set xor that connection's tag, answers there to that key.
 * Returns TBR_INVALID if the key is in use. */
int tbr_register(tbr_engine *engine, uint64_t key, void *memory, uint64_t nbytes, uint64_t origin,
                 unsigned rights, tbr_connection *only);
/* The same for a region whose parts are these runs. */
int tbr_register_runs(tbr_engine *engine, uint64_t key, const struct tbr_run *runs, uint64_t count,
                      unsigned rights, tbr_connection *only);
/* When this returns, no peer touches the memory again. */
void tbr_unregister(tbr_engine *engine, uint64_t key);
/* Puts `memory`, or with NULL nothing, at this offset of a region in parts. When this returns, no
 * peer touches what was there. */
int tbr_map(tbr_engine *engine, uint64_t key, uint64_t offset, uint64_t nbytes, void *memory);

/* Through a gate, the peer reaches the regions of a domain by gate << 32 | short key, within both
 * their rights and the gate's. The first store that is refused or given up bars it for all later
 * operations. Whatever an open or a barred gate refuses is never TBR_NO_REGION. Programs watch such
 * regions, so each stripe is verified first, and then stored in ascending order. */
int tbr_gate_open(tbr_connection *connection, uint32_t gate, uint32_t domain, unsigned rights);
bool tbr_gate_is_open(tbr_connection *connection, uint32_t gate);
/* When this returns, nothing more is stored or read through it. */
void tbr_gate_remove(tbr_connection *connection, uint32_t gate);
/* Stores as a write from the peer would, and returns that write's status. */
int tbr_store_for_peer(tbr_connection *connection, uint64_t key, uint64_t offset, const void *bytes,
                       uint64_t nbytes);

/* ---- Connections ---- */

struct tbr_connection_state {
    int status;                /* TBR_OK until the connection has ended */
    unsigned open_rails;       /* after the end, those that still wait for the peer's goodbye */
    uint64_t messages_waiting; /* notifications included */
};

/* Its events go to this queue. Operations may be posted to it through any. */
tbr_connection *tbr_connection_new(tbr_queue *queue, uint64_t tag, uint64_t timeout_ns);
/* Finishes what was posted, then ends. */
void tbr_connection_close(tbr_connection *connection);
/* Ends at once. What was posted completes with `status`. */
void tbr_connection_abort(tbr_connection *connection, int status);
void tbr_connection_state(tbr_connection *connection, struct tbr_connection_state *state);
/* Aborts if need be, and drops the messages that were not received. Any thread may call it. */
void tbr_connection_free(tbr_connection *connection);

/* ---- Rails ---- */

/* Each takes its own duplicate of the descriptors, or returns NULL and sets errno. */
tbr_rail *tbr_tcp_rail(int socket_fd);
tbr_rail *tbr_shm_rail(int socket_fd, int memory_fd, bool dialler, int peer_pid);
/* Whether the kernel lets this process read that one's memory. */
bool tbr_shm_can_pull(int peer_pid);
/* The peer must have the stream open. When the rail closes, it sends one byte on the socket
 * `report_fd`: 0, or the errno that broke it. `ring_frames` is the smaller ring_size of the two
 * ends. */
tbr_rail *tbr_stream_rail(int device_fd, int report_fd, unsigned ring_frames);

struct tbr_verbs_address {
    uint8_t gid[16];
    uint32_t queue_pair;
    uint32_t first_packet;
    uint16_t lid;
    uint8_t mtu;
    uint8_t reads; /* how many RDMA READs its device serves at once */
};

/* 0, ENOSYS if this build had no verbs headers, or ELIBACC if libibverbs is not installed. */
int tbr_verbs_support(void);
/* The rail must be connected before it is attached. It registers memory a window at a time. */
tbr_rail *tbr_verbs_rail(const char *device, uint8_t port, uint8_t gid_index, uint64_t window_bytes,
                         struct tbr_verbs_address *local);
/* Unless the peer is ready, the rail waits for it to speak first. Returns 0 or an errno. */
int tbr_verbs_connect(tbr_rail *rail, const struct tbr_verbs_address *remote, bool peer_is_ready);

/* For a rail that was never attached. */
void tbr_rail_close(tbr_rail *rail);

/* Encrypts all that passes `inner`, which it takes, also on failure. The keys have 32 bytes, and
 * must never be used again. */
tbr_rail *tbr_sealed_rail(tbr_rail *inner, const uint8_t *key_out, const uint8_t *key_in);
/* Whether OpenSSL's libcrypto is installed. */
bool tbr_can_encrypt(void);
/* The function of RFC 7748, on 32 bytes each. False for a point of small order. */
bool tbr_x25519(uint8_t *product, const uint8_t *scalar, const uint8_t *point);

struct tbr_rail_options {
    uint32_t salt_out; /* seeds the checksums, so that frames fit this rail alone */
    uint32_t salt_in;
    bool checksum; /* of payloads; headers always have one */
};

enum tbr_rail_state {
    TBR_RAIL_UP = 0,
    TBR_RAIL_SILENT = 1, /* still open, and used again if it answers */
    TBR_RAIL_BROKEN = 2, /* closed by an error, or by the end of the connection */
    TBR_RAIL_REMOVED = 3 /* closed by agreement */
};

struct tbr_rail_stats {
    int state;
    int error; /* errno, if the rail is broken */
    uint64_t bytes_sent;
    uint64_t bytes_received;
    uint64_t retransmits;
    uint64_t rate; /* bytes a second; 0 until measured */
    uint64_t rtt_ns;
};

/* Takes the rail, also on failure. Returns its slot, or a negative errno. */
int tbr_rail_attach(tbr_connection *connection, tbr_rail *rail,
                    const struct tbr_rail_options *options);
/* A window of 0 keeps the rail in reserve: it is used only when no other works. */
void tbr_rail_plan(tbr_connection *connection, int slot, uint64_t stripe_bytes,
                   uint64_t window_bytes);
void tbr_rail_stats(tbr_connection *connection, int slot, struct tbr_rail_stats *stats);
/* Closes the rail if it is open, and gives up the slot. With `farewell` the peer learns that the
 * rail was removed on purpose. */
void tbr_rail_detach(tbr_connection *connection, int slot, bool farewell);

/* ---- Submission and completion ---- */

enum tbr_opcode {
    TBR_WRITE = 0,
    TBR_READ = 1,
    TBR_FETCH_ADD = 2,
    TBR_COMPARE_SWAP = 3,
    TBR_SEND = 4,
    TBR_RECEIVE = 5,
    TBR_RECEIVE_NOTIFICATION = 6,
    TBR_ACCUMULATE = 7,
    /* Small writes to one region, packed into TBR_ONE_STRIPE at most. They are carried out in
     * order, up to the first that is refused. The completion's value is how many succeeded. */
    TBR_WRITE_PACKED = 8
};

/* Each packed write is one of these, and then its bytes, padded to a multiple of 8. */
struct tbr_packed_write {
    uint64_t offset, nbytes;
};

/* These two travel on the wire. */
enum tbr_element {
    TBR_INT8 = 0,
    TBR_INT16 = 1,
    TBR_INT32 = 2,
    TBR_INT64 = 3,
    TBR_UINT8 = 4,
    TBR_UINT16 = 5,
    TBR_UINT32 = 6,
    TBR_UINT64 = 7,
    TBR_FLOAT16 = 8,
    TBR_BFLOAT16 = 9,
    TBR_FLOAT32 = 10,
    TBR_FLOAT64 = 11
};

enum tbr_operator { TBR_SUM = 0, TBR_MINIMUM = 16, TBR_MAXIMUM = 32, TBR_PRODUCT = 48 };
/* Reductions that need no element. Only groups have them. */
enum tbr_bitwise { TBR_AND = 64, TBR_OR = 80, TBR_XOR = 96 };

/* Combines two arrays as TBR_ACCUMULATE does. The target is one of them, or overlaps neither. */
void tbr_reduce(unsigned reduction, void *target, const void *first, const void *second,
                uint64_t nbytes);
/* Turns sums into averages. The reduction's elements must be floats. */
void tbr_divide(unsigned reduction, void *target, uint32_t divisor, uint64_t nbytes);

enum tbr_flag {
    TBR_FENCE = 1,
    TBR_NOTIFY = 2,
    TBR_PROMPT = 4, /* it leaves at once, and is not gathered with what may be posted next */
    TBR_DELAYED_ACK =
        8,             /* nobody waits for it, so the peer may save its answer for a later frame */
    TBR_HALTS = 16,    /* if it is refused, its channel's later messages wait for tbr_resume */
    TBR_DETACHED = 32, /* it completes in the queue that has the connection's events */
    TBR_WATCHED = 64,  /* the buffer of this read gets no byte before its checksum has passed */
    TBR_UNCACHED = 128 /* loading its bytes is slow, so they are copied out once */
};

/* Lets an operation's runs be filled or emptied while it moves. It starts zeroed. */
struct tbr_pace {
    uint64_t allowed;
    void *operation;
};

struct tbr_request {
    tbr_connection *connection;
    uint64_t user_data;
    uint8_t opcode;
    uint8_t flags;
    uint8_t reduction; /* of TBR_ACCUMULATE: an element or-ed with an operator */
    uint32_t channel;
    uint32_t group;  /* for tbr_cancel_group */
    uint32_t beyond; /* a write is refused unless this many more bytes would fit too */
    void *local;
    uint64_t nbytes;
    uint64_t key;
    uint64_t offset;
    uint64_t operand;  /* the immediate, the addend or the new value */
    uint64_t expected; /* of TBR_COMPARE_SWAP */
    /* If not NULL, the remote offset of each `row_bytes` of `local`, in place of `offset`.
     * UINT64_MAX skips a row. The array must live as long as `local`. */
    const uint64_t *rows;
    uint64_t row_bytes; /* with 0, the rows are the runs, and none is skipped */
    /* If not NULL, the local bytes in place of `local`, for all but atomics and notifications. The
     * last ends at `nbytes`. The array must live as long as they do. */
    const struct tbr_run *runs;
    struct tbr_pace *pace; /* if not NULL, it waits for tbr_pace, and needs runs */
    uint64_t *operation;   /* if not NULL, tbr_submit stores it here */
};

/* What TBR_RECEIVE_NOTIFICATION receives. */
struct tbr_notification {
    uint64_t immediate;
    uint64_t key;
    uint64_t offset; /* UINT64_MAX for picked rows */
    uint64_t nbytes;
};

struct tbr_completion {
    uint64_t operation; /* valid until the ring's head has passed this entry */
    uint64_t status;
    uint64_t value; /* an atomic's old value, or a message's size */
    uint64_t user_data;
};

/* The next free entry of the submission ring, zeroed, or NULL if the ring is full. */
struct tbr_request *tbr_next_request(tbr_queue *queue);
/* The doorbell: starts all entries that were filled, and returns the last one's operation.
 * Returns 0 if memory ran out; that entry and the later ones are dropped. */
uint64_t tbr_submit(tbr_queue *queue);
/* Fills one entry and rings, for callers to whom each call is dear.
 * `command` is opcode | flags << 8 | channel << 16 | reduction << 40. */
uint64_t tbr_post(tbr_queue *queue, tbr_connection *connection, uint64_t command, void *local,
                  uint64_t nbytes, uint64_t key, uint64_t offset, uint64_t operand,
                  uint64_t user_data);
/* The same, with the other fields from `more`. */
uint64_t tbr_post_more(const struct tbr_request *more, tbr_queue *queue, tbr_connection *connection,
                       uint64_t command, void *local, uint64_t nbytes, uint64_t key,
                       uint64_t offset, uint64_t operand, uint64_t user_data);
/* What the last tbr_post returned if it had this user_data, and else 0. For a caller that an
 * exception has interrupted before it could store that. */
uint64_t tbr_last_posted(tbr_queue *queue, uint64_t user_data);
/* Receives with no operation, if the next message is there and fits, and no receive waits for it.
 * Returns its size, or else -1. */
int64_t tbr_take_message(tbr_connection *connection, uint32_t channel, void *local,
                         uint64_t nbytes);

enum tbr_poll_flag {
    TBR_POLL_WOKEN = 1, /* the queue's descriptor was readable */
    TBR_POLL_LAST = 2,  /* unless something has completed, the caller will now sleep */
    TBR_POLL_SLEEP = 4, /* with TBR_POLL_LAST: it sleeps here, until a signal or 50 ms at most */
    TBR_POLL_AGAIN = 8  /* the caller will poll again at once, so it looks at the rails only once */
};

/* The completion ring: TBR_RING_ENTRIES entries, indexed by a counter modulo that number. */
struct tbr_completion *tbr_completions(tbr_queue *queue);
/* Retires the entries before `head`, and returns the new tail. With `drive`, and while that pays,
 * the caller's thread runs that connection for a few microseconds to get a completion. */
uint64_t tbr_poll(tbr_queue *queue, uint64_t head, tbr_connection *drive, unsigned flags);
uint64_t tbr_poll_many(tbr_queue *queue, uint64_t head, tbr_connection *const *connections,
                       unsigned count, unsigned flags);
/* When this returns, the operation's buffer is the caller's again. A completion still follows.
 * Returns its value if the operation had already succeeded, and -1 otherwise. */
int64_t tbr_cancel(uint64_t operation);
/* An operation with TBR_HALTS that is refused completes with the value 1. Call this once for each.
 * Until then no message or notification that was posted later is delivered, so those that would
 * mislead the peer can be cancelled first. */
void tbr_resume(tbr_connection *connection, uint32_t channel);
/* As tbr_cancel, for all of a group that is not 0, except receives. None that waits gets to start.
 */
void tbr_cancel_group(tbr_connection *connection, uint32_t group);
/* Any thread may call these two. The operation may move its first `allowed` bytes, and end once
 * that exceeds its size. The first allowance covers TBR_ORDERED_BYTES at least, or all if it skips
 * rows. Returns how many of the first bytes it is done with, or -1 once it has completed. */
int64_t tbr_pace(tbr_connection *connection, struct tbr_pace *pace, uint64_t allowed);
/* It completes with TBR_FAULT. */
void tbr_pace_fail(tbr_connection *connection, struct tbr_pace *pace);

#endif
