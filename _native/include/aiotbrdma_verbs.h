/* The verbs model on the engine: queue pairs, and direct access to them. Constants and the layouts
 * of tbr_sge and tbr_wc are those of libibverbs. Any thread may call anything.
 *
 * A call that fails returns an errno, or returns NULL and sets errno. This header is also a cffi
 * declaration. */
#ifndef AIOTBRDMA_VERBS_H
#define AIOTBRDMA_VERBS_H

#include "aiotbrdma.h"

typedef struct tbr_device tbr_device;
typedef struct tbr_events tbr_events;
typedef struct tbr_pd tbr_pd;
typedef struct tbr_cq tbr_cq;
typedef struct tbr_srq tbr_srq;
typedef struct tbr_ah tbr_ah;
typedef struct tbr_qp tbr_qp;
typedef struct tbr_mailbox tbr_mailbox;

enum tbr_device_limit {
    TBR_GID_BYTES = 16,
    TBR_PORTS = 1,
    TBR_GIDS = 2,
    TBR_MOST_GIDS = 64, /* with the host's addresses, which the drop-in library adds */
    TBR_SLOT_SHIFT = 13,
    TBR_LAST_SLOT = 2046,
    TBR_FIRST_DEVICE_CHANNEL = 49152, /* from here, two for the device and for each queue pair */
    TBR_MAX_QP = 8190,
    TBR_MAX_WR = 65536,
    TBR_MAX_SGE = 32,
    TBR_MAX_INLINE = 1024,
    TBR_MAX_CQE = 4194304,
    TBR_MAX_RD_ATOMIC = 128,
    TBR_MAX_DATAGRAM = 4096,
    TBR_GRH_BYTES = 40, /* what comes before a datagram in its receive */
    TBR_MAX_MESSAGE = 0x7fffffff
};

/* Why this thread's last call failed, and what to do about it. */
const char *tbr_why(void);

/* ---- Devices ---- */

tbr_device *tbr_device_new(tbr_engine *engine);
/* Before the first queue pair. Their numbers then have this above TBR_SLOT_SHIFT bits. */
void tbr_device_take_slot(tbr_device *device, uint32_t slot);
/* For a process that exits: ends its queue pairs, with no completions, and waits up to a second for
 * its peers to hear of it. */
void tbr_device_farewell(tbr_device *device);
/* Likewise, but flushes them. Afterwards it touches neither the engine nor any memory. */
void tbr_device_close(tbr_device *device);
/* Closes it, and frees all its objects. */
void tbr_device_free(tbr_device *device);

/* Gives the queue pairs that lead to this GID their connection. The two differ only for the
 * device's own GID, where they are the ends of one. Neither may be freed until it is detached. */
int tbr_device_attach(tbr_device *device, const uint8_t *own_gid, const uint8_t *gid,
                      tbr_connection *outgoing, tbr_connection *incoming);
/* Aborts that connection. If there is none, all that waits for one gives up. */
void tbr_device_detach(tbr_device *device, const uint8_t *gid);
/* Gives, once, a GID for which datagrams have begun to wait. Whoever posts one must then ask, and
 * see to it that the GID is attached or detached. */
bool tbr_device_next_wanted(tbr_device *device, uint8_t *gid);

/* ---- Events ---- */

enum tbr_event_type {
    TBR_EVENT_COMPLETION = -1,
    TBR_EVENT_CQ_ERR = 0,
    TBR_EVENT_QP_FATAL = 1,
    TBR_EVENT_QP_REQ_ERR = 2,
    TBR_EVENT_QP_ACCESS_ERR = 3,
    TBR_EVENT_SRQ_LIMIT_REACHED = 15,
    TBR_EVENT_QP_LAST_WQE_REACHED = 16
};

struct tbr_event {
    int type;
    uint64_t tag; /* of the queue or queue pair */
};

/* `on_take`, unless NULL, sees each event that is taken, before its subject can have been freed. */
tbr_events *tbr_events_new(tbr_device *device, void (*on_take)(const struct tbr_event *event));
int tbr_events_free(tbr_events *events);
/* Resets the queue pairs that report to it, and closes its descriptor. They may still name it. */
void tbr_events_shut(tbr_events *events);
int tbr_events_fd(tbr_events *events);
/* Waits, unless the descriptor has O_NONBLOCK. */
int tbr_events_take(tbr_events *events, struct tbr_event *event);

/* ---- Memory ---- */

enum tbr_access {
    TBR_ACCESS_LOCAL_WRITE = 1,
    TBR_ACCESS_REMOTE_WRITE = 2,
    TBR_ACCESS_REMOTE_READ = 4,
    TBR_ACCESS_REMOTE_ATOMIC = 8
};

/* Whether a bare address leads to memory that allows this. Its pages are made present. */
bool tbr_memory_is_usable(void *memory, uint64_t nbytes, bool for_writing);

tbr_pd *tbr_pd_new(tbr_device *device);
int tbr_pd_free(tbr_pd *pd);

/* Both ends address the first byte as `iova`. The key serves as lkey and as rkey. With `in_parts`,
 * `memory` is not used, and the region is for peers alone. */
int tbr_mr_new(tbr_pd *pd, void *memory, uint64_t nbytes, uint64_t iova, unsigned access,
               bool in_parts, uint32_t *key);
/* As tbr_map. */
int tbr_mr_map(tbr_pd *pd, uint32_t key, uint64_t offset, uint64_t nbytes, void *memory);
/* When this returns, nothing touches the memory. Requests that were using it fail. */
void tbr_mr_free(tbr_pd *pd, uint32_t key);

/* ---- Completion queues ---- */

enum tbr_wc_status {
    TBR_WC_SUCCESS = 0,
    TBR_WC_LOC_LEN_ERR = 1,
    TBR_WC_LOC_PROT_ERR = 4,
    TBR_WC_WR_FLUSH_ERR = 5,
    TBR_WC_REM_INV_REQ_ERR = 9,
    TBR_WC_REM_ACCESS_ERR = 10,
    TBR_WC_REM_OP_ERR = 11,
    TBR_WC_RETRY_EXC_ERR = 12,
    TBR_WC_RNR_RETRY_EXC_ERR = 13,
    TBR_WC_GENERAL_ERR = 21
};

const char *tbr_wc_meaning(unsigned status);

enum tbr_wc_opcode {
    TBR_WC_SEND = 0,
    TBR_WC_RDMA_WRITE = 1,
    TBR_WC_RDMA_READ = 2,
    TBR_WC_COMP_SWAP = 3,
    TBR_WC_FETCH_ADD = 4,
    TBR_WC_RECV = 128,
    TBR_WC_RECV_RDMA_WITH_IMM = 129
};

enum tbr_wc_flag { TBR_WC_GRH = 1, TBR_WC_WITH_IMM = 2 };

struct tbr_wc {
    uint64_t wr_id;
    uint32_t status, opcode, vendor_err, byte_len, imm_data, qp_num, src_qp, wc_flags;
    uint64_t unused;
};

tbr_cq *tbr_cq_new(tbr_device *device, int entries, tbr_events *alarms, uint64_t tag);
/* Where its completion events go. Set once at most. */
void tbr_cq_set_channel(tbr_cq *cq, tbr_events *channel);
int tbr_cq_resize(tbr_cq *cq, int entries);
int tbr_cq_free(tbr_cq *cq);
/* Returns how many it took, or a negative errno: EOVERFLOW once a queue that overflowed is empty.
 */
int tbr_cq_poll(tbr_cq *cq, int count, struct tbr_wc *completions);
/* Asks for one event, at the next completion, or the next that is solicited or failed. */
void tbr_cq_arm(tbr_cq *cq, bool solicited_only);

/* ---- Shared receive queues ---- */

enum tbr_srq_field { TBR_SRQ_MAX_WR = 1, TBR_SRQ_LIMIT = 2 };

struct tbr_srq_attr {
    uint32_t max_wr, max_sge, srq_limit;
};

/* It starts with no limit. */
tbr_srq *tbr_srq_new(tbr_pd *pd, uint32_t max_wr, uint32_t max_sge, tbr_events *alarms,
                     uint64_t tag);
int tbr_srq_free(tbr_srq *srq);
/* A limit asks for one event, when a message leaves fewer receives than that. */
int tbr_srq_modify(tbr_srq *srq, const struct tbr_srq_attr *attr, unsigned fields);
void tbr_srq_query(tbr_srq *srq, struct tbr_srq_attr *attr);

/* ---- Address handles ---- */

struct tbr_ah_attr {
    uint8_t dgid[16];
    uint32_t is_global, port_num, sgid_index;
    uint32_t flow_label; /* these three only show in the receiver's GRH */
    uint8_t hop_limit, traffic_class;
};

tbr_ah *tbr_ah_new(tbr_pd *pd, const struct tbr_ah_attr *attr);
void tbr_ah_free(tbr_ah *ah);

/* ---- Queue pairs ---- */

enum tbr_qp_type { TBR_QPT_RC = 2, TBR_QPT_UC = 3, TBR_QPT_UD = 4 };

enum tbr_qp_state {
    TBR_QPS_RESET = 0,
    TBR_QPS_INIT = 1,
    TBR_QPS_RTR = 2,
    TBR_QPS_RTS = 3,
    TBR_QPS_SQD = 4,
    TBR_QPS_ERR = 6
};

enum tbr_qp_field {
    TBR_QP_STATE = 0x1,
    TBR_QP_CUR_STATE = 0x2,
    TBR_QP_ACCESS_FLAGS = 0x8,
    TBR_QP_PKEY_INDEX = 0x10,
    TBR_QP_PORT = 0x20,
    TBR_QP_QKEY = 0x40,
    TBR_QP_AV = 0x80,
    TBR_QP_PATH_MTU = 0x100,
    TBR_QP_TIMEOUT = 0x200,
    TBR_QP_RETRY_CNT = 0x400,
    TBR_QP_RNR_RETRY = 0x800,
    TBR_QP_RQ_PSN = 0x1000,
    TBR_QP_MAX_QP_RD_ATOMIC = 0x2000,
    TBR_QP_MIN_RNR_TIMER = 0x8000,
    TBR_QP_SQ_PSN = 0x10000,
    TBR_QP_MAX_DEST_RD_ATOMIC = 0x20000,
    TBR_QP_DEST_QPN = 0x100000
};

struct tbr_qp_cap {
    uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data;
};

struct tbr_qp_attr {
    uint32_t qp_state, qp_access_flags, pkey_index, port_num, path_mtu, dest_qp_num;
    uint32_t timeout, retry_cnt, rnr_retry, min_rnr_timer;
    uint32_t rq_psn, sq_psn, max_rd_atomic, max_dest_rd_atomic, qkey;
    uint32_t is_global, sgid_index; /* these and the GID are TBR_QP_AV */
    uint8_t dgid[16];
};

struct tbr_qp_init {
    tbr_cq *send_cq, *recv_cq;
    tbr_srq *srq; /* or NULL */
    struct tbr_qp_cap cap;
    uint32_t qp_type;
    bool signals_all;
};

/* Sets `cap` to what the queue pair has. */
tbr_qp *tbr_qp_new(tbr_pd *pd, struct tbr_qp_init *init, tbr_events *alarms, uint64_t tag);
void tbr_qp_free(tbr_qp *qp);
uint32_t tbr_qp_number(tbr_qp *qp);
/* After a change to RTR, the caller must see to it that the GID is attached or detached. */
int tbr_qp_modify(tbr_qp *qp, const struct tbr_qp_attr *attr, unsigned fields);
void tbr_qp_query(tbr_qp *qp, struct tbr_qp_attr *attr);

enum tbr_wr_opcode {
    TBR_WR_RDMA_WRITE = 0,
    TBR_WR_RDMA_WRITE_WITH_IMM = 1,
    TBR_WR_SEND = 2,
    TBR_WR_SEND_WITH_IMM = 3,
    TBR_WR_RDMA_READ = 4,
    TBR_WR_ATOMIC_CMP_AND_SWP = 5,
    TBR_WR_ATOMIC_FETCH_AND_ADD = 6
};

enum tbr_send_flag {
    TBR_SEND_FENCE = 1,
    TBR_SEND_SIGNALED = 2,
    TBR_SEND_SOLICITED = 4,
    TBR_SEND_INLINE = 8
};

struct tbr_sge {
    uint64_t addr;
    uint32_t length, lkey;
};

/* A receive uses only the first three. */
struct tbr_wr {
    uint64_t wr_id;
    const struct tbr_sge *sg_list;
    uint32_t num_sge;
    uint32_t opcode, send_flags, imm_data, rkey;
    uint64_t remote_addr, compare_add, swap;
};

/* A datagram is a request that names its destination. */
struct tbr_datagram_wr {
    struct tbr_wr wr;
    const tbr_ah *ah;
    uint32_t remote_qpn, remote_qkey;
};

/* These take requests up to the first bad one, and say how many that were. */
int tbr_qp_post_send(tbr_qp *qp, const struct tbr_wr *requests, unsigned count, unsigned *posted);
int tbr_qp_post_datagrams(tbr_qp *qp, const struct tbr_datagram_wr *requests, unsigned count,
                          unsigned *posted);
int tbr_qp_post_recv(tbr_qp *qp, const struct tbr_wr *requests, unsigned count, unsigned *posted);
int tbr_srq_post_recv(tbr_srq *srq, const struct tbr_wr *requests, unsigned count,
                      unsigned *posted);

/* ---- Rings in the caller's memory ---- */

struct tbr_ring_request {
    uint64_t wr_id, addr, remote_addr, compare_add, swap;
    uint32_t length, lkey, rkey, imm_data, opcode, send_flags;
};

struct tbr_ring_write {
    uint64_t wr_id, local_offset, remote_offset;
    uint32_t length, send_flags;
};

/* Counts that only grow. The caller moves the first and the last. */
struct tbr_doorbell {
    uint64_t submitted, taken, completed, reaped;
};

struct tbr_rings {
    tbr_qp *qp;
    uint32_t entries; /* of each ring: a power of two */
    struct tbr_doorbell *doorbell;
    struct tbr_wc *completions;
    /* One of these two. The writes' offsets count from the two addresses, with the two keys. */
    const struct tbr_ring_request *requests;
    const struct tbr_ring_write *writes;
    uint64_t addr, remote_addr;
    uint32_t lkey, rkey;
};

/* Posts what the send queue has room for, and polls its completion queue into the ring. A bad
 * request stays at `taken`. */
int tbr_rings_ring(const struct tbr_rings *rings);

/* ---- Mailboxes, whose layout is in aiotbrdma_mailbox.h ---- */

uint64_t tbr_mailbox_size(uint32_t slots, uint32_t slot_bytes);
/* Lays it out in the memory. It takes over the queue pair, which has a completion queue to itself,
 * and returns the key that the peer needs. */
tbr_mailbox *tbr_mailbox_new(tbr_qp *qp, void *memory, uint32_t slots, uint32_t slot_bytes,
                             uint32_t *key);
/* The queue pair must be in RTS. From now on the device polls the mailbox. */
void tbr_mailbox_start(tbr_mailbox *mailbox, uint32_t peers_key);
/* Leaves the queue pair in ERR, to be freed. */
void tbr_mailbox_free(tbr_mailbox *mailbox);

#endif
