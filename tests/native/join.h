/* A rail of a random kind between two connections of this process. */
#ifndef TBR_JOIN_H
#define TBR_JOIN_H

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "aiotbrdma.h"
#include "check.h"

#ifdef __SANITIZE_THREAD__
#define UNDER_TSAN true
#else
#define UNDER_TSAN false
#endif

static inline void join_by_rail(tbr_connection *here, tbr_connection *there)
{
    static const uint8_t keys[2][32] = {{1}, {2}};
    int sockets[2], memory = memfd_create("rail", MFD_ALLOW_SEALING);
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && !ftruncate(memory, TBR_SHM_BYTES) &&
          !fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
    /* TSan cannot see that two mappings are one memory, and so misses the order that they give. */
    bool is_shm = !UNDER_TSAN && one_in(3);
    bool is_sealed = !is_shm && tbr_can_encrypt() && one_in(3);
    struct tbr_rail_options options = {.checksum = one_in(2)};
    for (int at = 0; at < 2; at++) {
        tbr_rail *rail =
            is_shm ? tbr_shm_rail(sockets[at], memory, at, getpid()) : tbr_tcp_rail(sockets[at]);
        CHECK(rail && (!is_sealed || (rail = tbr_sealed_rail(rail, keys[at], keys[!at]))));
        CHECK(tbr_rail_attach(at ? there : here, rail, &options) >= 0);
        close(sockets[at]);
    }
    close(memory);
}

#endif
