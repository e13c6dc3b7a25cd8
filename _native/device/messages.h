/* What two devices say to each other, in the engine's messages. docs/protocol.md explains it. */
#ifndef TBR_MESSAGES_H
#define TBR_MESSAGES_H

#include "aiotbrdma_verbs.h"

/* Queue-pair channel 0 carries control messages, and its second channel datagrams. Each other one
 * is lent to a queue pair, which fetches large sends on the second. */
#define QP_CHANNELS (TBR_MAX_QP + 1)
#define CHANNEL_OF(number) ((uint16_t)(TBR_FIRST_DEVICE_CHANNEL + 2 * (number)))
#define FETCH_CHANNEL_OF(number) ((uint16_t)(CHANNEL_OF(number) + 1))
#define CONTROL_CHANNEL CHANNEL_OF(0)
#define DATAGRAM_CHANNEL FETCH_CHANNEL_OF(0)

enum control_type {
    CONTROL_HELLO = 1,
    CONTROL_ABSENT = 2,
    CONTROL_ACK = 3,
    CONTROL_GONE = 4,
    CONTROL_WRITTEN = 5,
};

enum hello_flag { WANTS_HELLO = 1, WANTS_ABSENT = 2 };

/* A generation is one stay of a queue pair in RTR and RTS. Its number is also that of its gate. */
struct control {
    uint8_t type, flags;
    uint8_t status; /* an ack's refusal of the next request; why the sender is gone */
    uint8_t access;
    uint32_t to_qp, from_qp, to_generation, from_generation;
    uint32_t number;   /* a hello's channel; otherwise a count of envelopes */
    uint32_t receives; /* an ack's credit: so many of the next envelopes will find a receive */
};

/* An envelope is the header of a request that the responder's device must see: a send, a write with
 * an immediate, or an empty request. Its last bytes follow, or all of them. */
struct envelope {
    uint32_t to_generation, from_generation;
    uint32_t nbytes, imm_data;
    uint64_t key;     /* where a send's other bytes can be read; a write's rkey */
    uint64_t address; /* where a write's last bytes belong */
    uint8_t opcode, is_solicited, rnr_retry;
    uint8_t has_ack, reserved[4];
    uint32_t served, receives; /* as in an ack */
};

/* Its payload follows. */
struct datagram {
    uint32_t to_qp, from_qp, qkey, imm_data, flow_label;
    uint8_t hop_limit, traffic_class, has_imm, is_solicited;
};

#define MOST_CARRIED 65536u
#define MESSAGE_BYTES (sizeof(struct envelope) + MOST_CARRIED)
_Static_assert(sizeof(struct control) == 28 && sizeof(struct envelope) == 48 &&
                   sizeof(struct datagram) == 24,
               "no padding");

#endif
