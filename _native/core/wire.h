/* The wire format, version 3. docs/protocol.md explains it. */
#ifndef TBR_WIRE_H
#define TBR_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "aiotbrdma.h"
#include "crc32c.h"
#include "piece.h"
#include "util/numbers.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian structs");

#define FRAME_MAGIC 0xa7b5

/* Both ends must agree on these. The simulator shrinks them to reach their edges often. */
#ifndef SMALL_LIMITS
#define STRIPE_WINDOW 2048
#define INLINE_PAYLOAD ((uint64_t)TBR_ONE_STRIPE)
#define LANE_CREDIT_BYTES (4 * MIB)
#define SESSION_CREDIT_BYTES (64 * MIB)
#define SESSION_CREDIT_MESSAGES 262144
#define HELD_BYTES (12 * MIB)
#define MOST_ROWS 1024u
#else
#define STRIPE_WINDOW 32
#define INLINE_PAYLOAD UINT64_C(96)
#define LANE_CREDIT_BYTES (2 * KIB)
#define SESSION_CREDIT_BYTES (3 * KIB)
#define SESSION_CREDIT_MESSAGES 12
#define HELD_BYTES UINT64_C(1400)
#define MOST_ROWS 4u
#endif

_Static_assert(MOST_ROWS <= MAX_RUNS, "one call stores a stripe");

enum frame_type {
    /* These concern one rail, and are never repeated. */
    FRAME_ACK = 1,
    FRAME_ANSWER = 2,
    FRAME_PING = 3,
    FRAME_PONG = 4,
    FRAME_BYE = 5,
    FRAME_ROWS = 6,
    /* Stripes: numbered, repeated on any rail until answered, and carried out once. */
    FRAME_FIRST_STRIPE = 16,
    FRAME_WRITE = 16,
    FRAME_READ = 17,
    FRAME_FETCH_ADD = 18,
    FRAME_COMPARE_SWAP = 19,
    FRAME_MESSAGE = 20,
    FRAME_OFFER = 21,
    FRAME_GRANT = 22,
    FRAME_DROP = 23,
    FRAME_CREDIT = 24,
    FRAME_VOID = 25,
    FRAME_CLOSE = 26,
    FRAME_ACCUMULATE = 27,
    FRAME_PACKED = 28,
    FRAME_READ_DONE = 29,
};

enum frame_flag {
    FLAG_CHECKED = 1,       /* payload_crc is set */
    FLAG_BOUNCE = 2,        /* the payload moves between private copies */
    FLAG_NEEDS_SUCCESS = 4, /* it fails if the stripe named by `after` did, or a message's chain */
    FLAG_CHARGED = 8,       /* the message uses credit */
    FLAG_DELAYED_ACK = 16, /* the acknowledgement may wait for other output, or for the next tick */
    FLAG_ROWS = 32,        /* the payload is several rows, whose offsets came in a FRAME_ROWS */
    FLAG_CLOSING = 64,     /* of a ping: its sender waits to close */
};

/* Besides an enum tbr_status, a stripe can be answered with a reason to send it again, or with the
 * word that it is held until its turn. Its status then follows unasked. */
enum interim_status { RETRY_DAMAGED = 64, RETRY_BUSY = 65, RETRY_EARLY = 66, STRIPE_HELD = 67 };

enum bye_reason {
    BYE_RAIL,
    BYE_CLOSED,
    BYE_ABORTED,
    BYE_LOST,
    BYE_NO_PROGRESS,
    BYE_DEADLOCK,
    BYE_REASONS
};

/* A lane is a channel's messages or its notifications: channel << 1 | kind. */
enum lane_kind { MESSAGES = 0, NOTIFICATIONS = 1, LANE_KINDS = 2 };
#define LANE_BITS 18
_Static_assert(2 * TBR_CHANNELS <= 1 << LANE_BITS, "every channel has its lanes");

struct frame {
    uint16_t magic;
    uint8_t type;
    uint8_t flags;
    uint8_t attempt;
    uint8_t status;
    uint16_t after;  /* if not 0, stripe `sequence - after` must have been carried out */
    uint32_t length; /* of the payload */
    uint32_t lane;   /* or an accumulate's reduction */
    uint64_t sequence;
    uint64_t key; /* of a region, or the number of a message */
    uint64_t offset;
    uint64_t size;
    uint32_t payload_crc;
    uint32_t header_crc;
};
_Static_assert(sizeof(struct frame) == 56, "no padding");

/* The payload of FRAME_ACK is an array of these. */
struct ack {
    uint64_t sequence;
    uint64_t value;
    uint8_t count; /* of consecutive stripes with this answer */
    uint8_t attempt;
    uint8_t status;
    uint8_t reserved[5];
};
_Static_assert(sizeof(struct ack) == 24, "no padding");

/* Whether the payload is the user's, and counts in the statistics. */
static inline bool frame_carries_data(const struct frame *frame)
{
    return frame->type == FRAME_WRITE || frame->type == FRAME_ANSWER ||
           frame->type == FRAME_ACCUMULATE || frame->type == FRAME_PACKED ||
           (frame->type == FRAME_MESSAGE && (frame->lane & 1) == MESSAGES);
}

/* What a stripe that names a predecessor counts towards HELD_BYTES, until it is settled. */
static inline uint64_t frame_held_bytes(const struct frame *frame)
{
    return sizeof *frame + frame->length;
}

static inline uint32_t frame_crc(const struct frame *frame, uint32_t salt)
{
    return crc32c(salt, frame, offsetof(struct frame, header_crc));
}

#endif
