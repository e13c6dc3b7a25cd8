/* The one port, which stands for all rails, and its tables. */
#include "library.h"

#undef ibv_query_port

enum { PHYSICAL_LINK_UP = 5, DEFAULT_PKEY = 0xffff, SYSFS_ROCE_V2 = 1 };

/* The speeds that all programs can read from a width and a lane's speed, in Mbit/s. */
static const struct speed {
    uint32_t megabits;
    uint8_t width, lane;
} speeds[] = {{2500, 1, 1},    {5000, 1, 2},   {10000, 1, 4},  {20000, 2, 2}, {25000, 1, 32},
              {30000, 8, 1},   {40000, 2, 4},  {50000, 1, 64}, {60000, 8, 2}, {80000, 4, 4},
              {100000, 2, 32}, {120000, 8, 4}, {200000, 2, 64}};

static const struct speed *nearest_speed(uint64_t megabits)
{
    const struct speed *speed = speeds, *last = speeds + sizeof speeds / sizeof *speeds - 1;
    while (speed < last && 2 * megabits > speed[0].megabits + speed[1].megabits)
        speed++;
    return speed;
}

static int ask_speed(struct ibv_context *context, uint64_t *megabits)
{
    struct host_packet packet = {.kind = REQUEST_SPEED};
    int error = check_owner(context) ? EIO : tbr_host_ask(&packet);
    *megabits = packet.id;
    return fail(error);
}

static int check_entry(uint32_t port, uint32_t index, uint32_t count)
{
    return port >= 1 && port <= TBR_PORTS && index < count ? 0 : fail(EINVAL);
}

int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t nbytes)
{
    uint64_t megabits;
    if (check_entry(port, 0, 1) || ask_speed(context, &megabits))
        return errno;
    const struct ibv_port_attr ours = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = (int)host_of(context)->gid_count,
        .port_cap_flags = IBV_PORT_CM_SUP,
        .max_msg_sz = TBR_MAX_MESSAGE,
        .pkey_tbl_len = 1,
        .max_vl_num = 1,
        .active_width = nearest_speed(megabits)->width,
        .active_speed = nearest_speed(megabits)->lane,
        .phys_state = PHYSICAL_LINK_UP,
        .link_layer = IBV_LINK_LAYER_ETHERNET,
        .flags = IBV_QPF_GRH_REQUIRED,
    };
    memset(attr, 0, nbytes);
    memcpy(attr, &ours, nbytes < sizeof ours ? nbytes : sizeof ours);
    return 0;
}

/* Its callers may know only the oldest form of the struct. */
EXPORTED int ibv_query_port(struct ibv_context *context, uint8_t port,
                            struct _compat_ibv_port_attr *attr)
{
    return query_port(context, port, (void *)attr, offsetof(struct ibv_port_attr, flags) + 1);
}

/* In units of 100 Mbit/s. */
EXPORTED int ibv_query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed)
{
    if (check_entry(port, 0, 1) || ask_speed(context, speed))
        return errno;
    *speed = (*speed + 99) / 100;
    return 0;
}

EXPORTED int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    if (check_entry(port, (uint32_t)index, host_of(context)->gid_count))
        return -1;
    memcpy(gid->raw, host_of(context)->gids[index], sizeof gid->raw);
    return 0;
}

EXPORTED int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index,
                                int *type)
{
    *type = SYSFS_ROCE_V2;
    return check_entry(port, index, host_of(context)->gid_count) ? -1 : 0;
}

EXPORTED int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                               struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    if (flags || entry_size < sizeof *entry ||
        check_entry(port, index, host_of(context)->gid_count))
        return fail(EINVAL);
    *entry = (struct ibv_gid_entry){.gid_index = index, port, IBV_GID_TYPE_ROCE_V2};
    memcpy(entry->gid.raw, host_of(context)->gids[index], sizeof entry->gid.raw);
    return 0;
}

EXPORTED ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                                      size_t room, uint32_t flags, size_t entry_size)
{
    uint32_t count = host_of(context)->gid_count;
    int error = room < count ? EINVAL : 0;
    for (uint32_t index = 0; index < count && !error; index++)
        error = _ibv_query_gid_ex(context, 1, index, (void *)((char *)entries + index * entry_size),
                                  flags, entry_size);
    return error ? -fail(error) : (ssize_t)count;
}

EXPORTED int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    (void)context;
    *pkey = DEFAULT_PKEY;
    return check_entry(port, (uint32_t)index, 1) ? -1 : 0;
}

EXPORTED int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
    (void)context;
    return check_entry(port, pkey != DEFAULT_PKEY, 1) ? -1 : 0;
}
