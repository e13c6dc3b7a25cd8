/* For nvcc and for hipcc. */
#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

#include <stdlib.h>
#include <sys/mman.h>

#include "aiotbrdma_gpu.h"
#include "rank.h"

struct call {
    tbr_mailbox_header *boxes[TBR_MOST_PEERS];
    unsigned number, ranks, count;
    float *data;
    bool *works;
};

struct rank {
    struct call call;
    GPU(Stream_t) stream;
    volatile bool *works;
};

/* A real kernel would compute before and after it. */
__global__ void all_reduce(struct call call)
{
    bool works = tbr_all_reduce(call.boxes, call.number, call.ranks, call.data, call.count);
    if (!threadIdx.x)
        *call.works = works;
}

/* Returns the GPU's address of new host memory, or NULL. */
static char *registered(size_t nbytes, void **host)
{
    void *device = NULL;
    *host = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
                 -1, 0);
    bool works = *host != MAP_FAILED &&
                 GPU(HostRegister)(*host, nbytes, GPU(HostRegisterMapped)) == GPU(Success) &&
                 GPU(HostGetDevicePointer)(&device, *host, 0) == GPU(Success);
    return works ? (char *)device : NULL;
}

struct rank *rank_open(unsigned number, unsigned ranks, unsigned stride, unsigned count,
                       void **mailboxes, float **data)
{
    struct rank *rank = (struct rank *)calloc(1, sizeof *rank);
    char *boxes = registered((size_t)(ranks - 1) * stride, mailboxes);
    rank->call = {{},
                  number,
                  ranks,
                  count,
                  (float *)registered(count * sizeof(float), (void **)data),
                  (bool *)registered(sizeof(bool), (void **)&rank->works)};
    if (!boxes || !rank->call.data || !rank->call.works || ranks - 1 > TBR_MOST_PEERS ||
        GPU(StreamCreateWithFlags)(&rank->stream, GPU(StreamNonBlocking)) != GPU(Success))
        return NULL;
    for (unsigned peer = 0; peer + 1 < ranks; peer++)
        rank->call.boxes[peer] = (tbr_mailbox_header *)(boxes + (size_t)peer * stride);
    /* Loading the kernel may wait for all others, so it is done before any of them spins. */
    all_reduce<<<1, 256, 0, rank->stream>>>({{}, 0, 1, 0, NULL, rank->call.works});
    return GPU(StreamSynchronize)(rank->stream) == GPU(Success) && *rank->works ? rank : NULL;
}

bool rank_all_reduce(struct rank *rank)
{
    *rank->works = false;
    all_reduce<<<1, 256, 0, rank->stream>>>(rank->call);
    return GPU(StreamSynchronize)(rank->stream) == GPU(Success) && *rank->works;
}
