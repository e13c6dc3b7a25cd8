/* IP addresses, and looking them up. */
#include <netdb.h>
#include <unistd.h>

#include "manager.h"

size_t address_bytes(const struct sockaddr *address)
{
    int family = address ? address->sa_family : AF_UNSPEC;
    return family == AF_INET    ? sizeof(struct sockaddr_in)
           : family == AF_INET6 ? sizeof(struct sockaddr_in6)
                                : 0;
}

struct host_address address_packed(const struct sockaddr *address)
{
    const struct sockaddr_in *v4 = (const void *)address;
    const struct sockaddr_in6 *v6 = (const void *)address;
    struct host_address packed = {.family = address->sa_family};
    if (packed.family == AF_INET) {
        memcpy(packed.ip, &v4->sin_addr, sizeof v4->sin_addr);
        packed.port = be16toh(v4->sin_port);
    } else if (packed.family == AF_INET6) {
        memcpy(packed.ip, &v6->sin6_addr, sizeof v6->sin6_addr);
        packed.port = be16toh(v6->sin6_port);
        packed.scope = v6->sin6_scope_id;
    }
    return packed;
}

void address_unpack(const struct host_address *packed, struct sockaddr_storage *address)
{
    struct sockaddr_in v4 = {AF_INET, .sin_port = htobe16(packed->port)};
    struct sockaddr_in6 v6 = {AF_INET6, v4.sin_port, .sin6_scope_id = packed->scope};
    memcpy(&v4.sin_addr, packed->ip, sizeof v4.sin_addr);
    memcpy(&v6.sin6_addr, packed->ip, sizeof v6.sin6_addr);
    memset(address, 0, sizeof *address);
    if (packed->family == AF_INET)
        memcpy(address, &v4, sizeof v4);
    else
        memcpy(address, &v6, sizeof v6);
}

bool address_is_any(const struct sockaddr *address)
{
    struct host_address packed = address_packed(address), any = {0};
    return !memcmp(packed.ip, any.ip, sizeof any.ip);
}

bool address_is_loopback(const struct sockaddr *address)
{
    struct host_address packed = address_packed(address);
    return packed.family == AF_INET ? packed.ip[0] == IN_LOOPBACKNET
                                    : !memcmp(packed.ip, &in6addr_loopback, sizeof packed.ip);
}

/* Connecting a UDP socket chooses a route, and sends nothing. */
int address_towards(const struct sockaddr *remote, struct sockaddr_storage *local)
{
    int fd = socket(remote->sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_routed = fd >= 0 && !connect(fd, remote, (socklen_t)address_bytes(remote)) &&
                     !getsockname(fd, (struct sockaddr *)local, &(socklen_t){sizeof *local});
    int error = is_routed ? 0 : errno;
    if (fd >= 0)
        close(fd);
    /* The port has the same place in both families. */
    memset((char *)local + offsetof(struct sockaddr_in, sin_port), 0, sizeof(in_port_t));
    return error;
}

/* ---- rdma_getaddrinfo ---- */

static bool keep_address(struct sockaddr **kept, socklen_t *length, const struct sockaddr *address,
                         socklen_t nbytes)
{
    if (*kept || !address || !nbytes)
        return true;
    if (!(*kept = malloc(nbytes)))
        return false;
    memcpy(*kept, address, *length = nbytes);
    return true;
}

/* Returns as getaddrinfo does. */
static int look_up(const char *node, const char *service, struct rdma_addrinfo *info)
{
    bool is_passive = info->ai_flags & RAI_PASSIVE;
    bool has_datagrams = info->ai_qp_type == IBV_QPT_UD || info->ai_port_space == RDMA_PS_UDP;
    struct addrinfo *found,
        wanted = {.ai_flags = (is_passive ? AI_PASSIVE : 0) |
                              (info->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
                  .ai_family = info->ai_family,
                  .ai_socktype = has_datagrams ? SOCK_DGRAM : SOCK_STREAM};
    int error = getaddrinfo(node, service, &wanted, &found);
    if (error)
        return error;
    info->ai_flags &= RAI_PASSIVE;
    info->ai_family = found->ai_family;
    if (!info->ai_qp_type)
        info->ai_qp_type = has_datagrams ? IBV_QPT_UD : IBV_QPT_RC;
    if (!info->ai_port_space)
        info->ai_port_space = has_datagrams ? RDMA_PS_UDP : RDMA_PS_TCP;
    bool is_kept = keep_address(is_passive ? &info->ai_src_addr : &info->ai_dst_addr,
                                is_passive ? &info->ai_src_len : &info->ai_dst_len, found->ai_addr,
                                found->ai_addrlen);
    freeaddrinfo(found);
    return is_kept ? 0 : EAI_MEMORY;
}

EXPORTED int rdma_getaddrinfo(const char *node, const char *service,
                              const struct rdma_addrinfo *hints, struct rdma_addrinfo **result)
{
    if (!node && !service && !hints)
        return fail(EINVAL);
    const struct rdma_addrinfo given = hints ? *hints : (struct rdma_addrinfo){0};
    struct rdma_addrinfo *info = malloc(sizeof *info);
    if (!info)
        return -1;
    *info = (struct rdma_addrinfo){given.ai_flags, given.ai_family, given.ai_qp_type,
                                   .ai_port_space = given.ai_port_space};
    int error = 0;
    if (node || service)
        error = look_up(node, service, info);
    else if (!keep_address(&info->ai_dst_addr, &info->ai_dst_len, given.ai_dst_addr,
                           given.ai_dst_len))
        error = EAI_MEMORY;
    if (!error &&
        !keep_address(&info->ai_src_addr, &info->ai_src_len, given.ai_src_addr, given.ai_src_len))
        error = EAI_MEMORY;
    if (error)
        rdma_freeaddrinfo(info);
    else
        *result = info;
    return error;
}

EXPORTED void rdma_freeaddrinfo(struct rdma_addrinfo *info)
{
    for (struct rdma_addrinfo *next; info; info = next) {
        next = info->ai_next;
        free(info->ai_src_addr);
        free(info->ai_dst_addr);
        free(info);
    }
}
