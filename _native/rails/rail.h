/* A rail: an ordered stream of bytes to the peer. No call waits for the peer's bytes or for room.
 *
 * One thread may write while another reads. `is_readable` and `set_sleeping` may run beside
 * anything; `recall`, `stop_storing` and `close` beside neither a read nor a write. `read`,
 * `write`, `tidy`, `stop_storing` and `close` may wait for a driver, so no connection's lock is
 * held for them. */
#ifndef TBR_RAIL_H
#define TBR_RAIL_H

#include <stdatomic.h>
#include <sys/types.h>

#include "aiotbrdma.h"
#include "core/user_memory.h"

/* The kernel scatters narrower rows more slowly than a second copy of ours does. */
#define NARROW_ROW 2048

struct rail_kind {
    /* These two return the count, which may be 0, or a negative errno. `spoiled` is set if bytes
     * were counted that the rail could not get. After -EFAULT from `read`, no byte is lost. */
    ssize_t (*write)(tbr_rail *rail, const struct piece *pieces, unsigned count);
    ssize_t (*read)(tbr_rail *rail, const struct space *spaces, unsigned count, bool *spoiled);
    /* Cheap enough to spin on. */
    bool (*is_readable)(tbr_rail *rail);
    void (*close)(tbr_rail *rail);

    /* For a rail that lends memory: when this returns, the peer no longer reads from the range. */
    void (*recall)(tbr_rail *rail, const void *memory, size_t nbytes);

    /* For a rail that registers memory: this owner of extents has ended. If it returns true, the
     * registrations last until `tidy` has returned. Both may run beside anything. */
    bool (*forget)(tbr_rail *rail, const void *owner);
    void (*tidy)(tbr_rail *rail);

    /* For a rail whose device stores by itself. While a `read` leaves `is_storing` set, the next is
     * given the rest of the same space. This gives that up, and loses no bytes. */
    void (*stop_storing)(tbr_rail *rail);

    /* For a rail whose descriptor is only a doorbell, which the peer rings when it has written to
     * a sleeping reader or has made room for a writer. `answer` silences it. */
    void (*set_sleeping)(tbr_rail *rail, bool is_sleeping);
    void (*answer)(tbr_rail *rail);

    /* Its descriptor is readable exactly when it is. */
    bool is_socket;
    /* Its driver has one mutex for reads, writes and polls, and holds it while it copies. */
    bool has_one_mutex;

    /* See struct link_traits. */
    uint64_t handicap_ns;
    bool lossy;
    unsigned least_row_bytes;
};

struct tbr_rail {
    const struct rail_kind *kind;
    int fd;
    unsigned ring_frames;    /* see struct link_traits */
    int peer_pid;            /* not 0 if the rail is memory shared with that process */
    atomic_bool holds_input; /* a read would return bytes that the descriptor does not show */
    bool is_storing;         /* the reader's */
};

#endif
