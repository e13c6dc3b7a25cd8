/* A small all-reduce that a CUDA or HIP kernel does by itself, through mailboxes.
 *
 * Include it after the runtime's header, and in the place of aiotbrdma_mailbox.h, whose functions
 * kernels may then call too. The mailboxes must lie in pinned host memory that is coherent. */
#ifndef AIOTBRDMA_GPU_H
#define AIOTBRDMA_GPU_H

#include <stdint.h>

/* Fences and not atomics, which many buses lack. */
static inline __device__ uint64_t tbr_acquire(const volatile uint64_t *word)
{
    uint64_t value = *word;
    __threadfence_system();
    return value;
}

static inline __device__ void tbr_release(volatile uint64_t *word, uint64_t value)
{
    __threadfence_system();
    *word = value;
}

#define TBR_MAILBOX_FUNCTION static inline __device__
#define TBR_MAILBOX_ACQUIRE tbr_acquire
#define TBR_MAILBOX_RELEASE tbr_release
#include "aiotbrdma_mailbox.h"

enum { TBR_MOST_PEERS = 15 };

template <unsigned nbytes> struct tbr_bits;
template <> struct tbr_bits<2> {
    typedef uint16_t type;
};
template <> struct tbr_bits<4> {
    typedef uint32_t type;
};

/* Past the GPU's caches, which may hold the slot's last letter. */
template <typename T> static inline __device__ float tbr_load(const void *payload, uint64_t at)
{
    typename tbr_bits<sizeof(T)>::type bits =
        ((const volatile typename tbr_bits<sizeof(T)>::type *)payload)[at];
    T value;
    __builtin_memcpy((void *)&value, &bits, sizeof value);
    return (float)value;
}

/* These two wait, and return NULL if the mailbox has ended. */

static inline __device__ void *tbr_await_slot(struct tbr_mailbox_header *box)
{
    void *payload;
    while (!(payload = tbr_mailbox_reserve(box)) && !tbr_mailbox_has_ended(box)) {
    }
    return payload;
}

/* Also if the letter is not the one expected. */
static inline __device__ void *tbr_await_letter(struct tbr_mailbox_header *box, uint64_t tag,
                                                uint64_t nbytes)
{
    uint64_t its_tag, its_bytes;
    for (bool has_ended = false;;) {
        const void *payload = tbr_mailbox_peek(box, &its_tag, &its_bytes);
        if (payload || has_ended)
            return payload && its_tag == tag && its_bytes == nbytes ? (void *)payload : NULL;
        has_ended = tbr_mailbox_has_ended(box); /* a letter may have come just before */
    }
}

/* Sums `data` over all ranks, in place. T is float, half or bfloat16.
 *
 * All threads of one one-dimensional block call it. `boxes` has a mailbox to each other rank, in
 * the order of the ranks, all with the same slot size. The sum is taken in float and in that order,
 * so all ranks get the same bits. Returns false if a mailbox has ended, or a rank gave another
 * count. */
template <typename T>
__device__ bool tbr_all_reduce(struct tbr_mailbox_header *const *boxes, unsigned rank,
                               unsigned ranks, T *data, uint64_t count)
{
    __shared__ void *payloads[TBR_MOST_PEERS];
    const unsigned peers = ranks - 1;
    if (!peers || peers > TBR_MOST_PEERS || boxes[0]->slot_bytes < sizeof(T))
        return !peers;
    const uint64_t most = boxes[0]->slot_bytes / sizeof(T);
    for (uint64_t left = count, length; left; left -= length, data += length) {
        length = left < most ? left : most;
        __syncthreads();
        for (unsigned peer = 0; !threadIdx.x && peer < peers; peer++)
            payloads[peer] = tbr_await_slot(boxes[peer]);
        __syncthreads();
        for (unsigned peer = 0; peer < peers; peer++) {
            if (!payloads[peer])
                return false;
            for (uint64_t at = threadIdx.x; at < length; at += blockDim.x)
                ((T *)payloads[peer])[at] = data[at];
        }
        __threadfence_system();
        __syncthreads();
        for (unsigned peer = 0; !threadIdx.x && peer < peers; peer++)
            tbr_mailbox_post(boxes[peer], left, length * sizeof(T));
        for (unsigned peer = 0; !threadIdx.x && peer < peers; peer++)
            payloads[peer] = tbr_await_letter(boxes[peer], left, length * sizeof(T));
        __syncthreads();
        for (unsigned peer = 0; peer < peers; peer++)
            if (!payloads[peer])
                return false;
        for (uint64_t at = threadIdx.x; at < length; at += blockDim.x) {
            float sum = 0;
            for (unsigned each = 0; each < ranks; each++)
                sum += each == rank ? (float)data[at]
                                    : tbr_load<T>(payloads[each - (each > rank)], at);
            data[at] = (T)sum;
        }
        __syncthreads();
        for (unsigned peer = 0; !threadIdx.x && peer < peers; peer++)
            tbr_mailbox_release(boxes[peer]);
    }
    return true;
}

#endif
