/* The ranks of examples/gpu_all_reduce, with aiotbrdma_gpu.h run by a block of CPU threads. */
#include <atomic>
#include <barrier>
#include <cstdlib>
#include <thread>
#include <vector>

enum { THREADS = 3 };

struct block {
    std::barrier<> barrier{THREADS};
};

static thread_local block *own_block;
static thread_local struct {
    unsigned x;
} threadIdx, blockDim = {THREADS};

#define __device__
/* Each rank is a copy of this library, and so has its own. */
#define __shared__ static
#define __syncthreads() own_block->barrier.arrive_and_wait()
#define __threadfence_system() \
    (std::atomic_thread_fence(std::memory_order_seq_cst), std::this_thread::yield())

#include "aiotbrdma_gpu.h"
#include "rank.h"

struct rank {
    tbr_mailbox_header *boxes[TBR_MOST_PEERS];
    unsigned number, ranks, count;
    float *data;
};

rank *rank_open(unsigned number, unsigned ranks, unsigned stride, unsigned count, void **mailboxes,
                float **data)
{
    *mailboxes = aligned_alloc(64, (ranks - 1) * stride);
    rank *made = new rank{{}, number, ranks, count, *data = new float[count]};
    for (unsigned peer = 0; peer + 1 < ranks; peer++)
        made->boxes[peer] = (tbr_mailbox_header *)((char *)*mailboxes + peer * stride);
    return made;
}

bool rank_all_reduce(rank *self)
{
    block shared;
    std::atomic<unsigned> successes;
    std::vector<std::thread> threads;
    for (unsigned index = 0; index < THREADS; index++)
        threads.emplace_back([&, index] {
            own_block = &shared;
            threadIdx.x = index;
            successes +=
                tbr_all_reduce(self->boxes, self->number, self->ranks, self->data, self->count);
        });
    for (auto &thread : threads)
        thread.join();
    return successes == THREADS;
}
