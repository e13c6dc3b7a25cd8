/* Protection domains and memory regions. */
#include <sys/mman.h>
#include <unistd.h>

#include "library.h"

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

EXPORTED struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct pd *pd = calloc(1, sizeof *pd);
    if (!pd || check_owner(context) || !(pd->own = tbr_pd_new(context_of(context)->host->device)))
        return fail_new(errno, pd);
    pd->ibv.context = context;
    return &pd->ibv;
}

EXPORTED int ibv_dealloc_pd(struct ibv_pd *pd)
{
    int error = check_owner(pd->context) ? EIO : tbr_pd_free(((struct pd *)pd)->own);
    if (!error)
        free(pd);
    return fail(error);
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length,
                                         uint64_t iova, unsigned access)
{
    /* A device may ignore the optional flags, and these two change nothing here. */
    access &= ~(unsigned)(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB | IBV_ACCESS_MW_BIND);
    if (access & IBV_ACCESS_ON_DEMAND)
        return fail_new(EOPNOTSUPP, NULL);
    /* As pinning would, this refuses a GPU's addresses, which the CPU cannot reach. */
    if (!tbr_memory_is_usable(address, length, access & IBV_ACCESS_LOCAL_WRITE))
        return fail_new(EFAULT, NULL);
    struct mr *mr = calloc(1, sizeof *mr);
    uint32_t key;
    if (!mr || check_owner(pd->context) ||
        fail(tbr_mr_new(((struct pd *)pd)->own, address, length, iova, access, false, &key)))
        return fail_new(errno, mr);
    mr->ibv = (struct ibv_mr){pd->context, pd, address, length, .lkey = key, .rkey = key};
    return &mr->ibv;
}

/* The CPU moves the bytes, so the exporter must let it map them. */
EXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                          uint64_t iova, int fd, int access)
{
    /* NCCL and UCX ask so whether any GPU's memory will do, and then no longer stage it. */
    if (fd < 0)
        return fail_new(EOPNOTSUPP, NULL);
    off_t size = lseek(fd, 0, SEEK_END);
    if (size < 0 || offset > (uint64_t)size || length > (uint64_t)size - offset)
        return fail_new(size < 0 && errno == EBADF ? EBADF : EINVAL, NULL);
    int rights = access & IBV_ACCESS_LOCAL_WRITE ? PROT_READ | PROT_WRITE : PROT_READ;
    /* From its start, since DRM's exporters silently ignore a mapping's offset. */
    char *mapping = mmap(NULL, offset + length, rights, MAP_SHARED, fd, 0);
    if (mapping == MAP_FAILED)
        return NULL;
    struct mr *mr =
        (struct mr *)ibv_reg_mr_iova2(pd, mapping + offset, length, iova, (unsigned)access);
    if (!mr) {
        int error = errno;
        munmap(mapping, offset + length);
        return fail_new(error, NULL);
    }
    mr->ibv.addr = (void *)(uintptr_t)offset;
    mr->mapping = mapping;
    mr->mapping_bytes = offset + length;
    return &mr->ibv;
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *address, size_t length,
                                        uint64_t iova, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, iova, (unsigned)access);
}

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
    if (check_owner(mr->context))
        return EIO;
    tbr_mr_free(((struct pd *)mr->pd)->own, mr->lkey);
    if (((struct mr *)mr)->mapping)
        munmap(((struct mr *)mr)->mapping, ((struct mr *)mr)->mapping_bytes);
    free(mr);
    return 0;
}

/* This value means that the region is as it was. */
EXPORTED int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *address,
                          size_t length, int access)
{
    (void)mr, (void)flags, (void)pd, (void)address, (void)length, (void)access;
    errno = EOPNOTSUPP;
    return IBV_REREG_MR_ERR_INPUT;
}
