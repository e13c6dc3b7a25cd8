/* Constants as text, and rates as numbers. Programs and scripts compare these with what libibverbs
 * returns, so the values are the same. Numbers stand for names that older headers lack. */
#include "library.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NAME_OF(names, value) \
    ((size_t)(value) < COUNT(names) && names[value] ? names[value] : "unknown")

EXPORTED const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    static const char *const names[] = {"success",
                                        "local length error",
                                        "local QP operation error",
                                        "local EE context operation error",
                                        "local protection error",
                                        "Work Request Flushed Error",
                                        "memory management operation error",
                                        "bad response error",
                                        "local access error",
                                        "remote invalid request error",
                                        "remote access error",
                                        "remote operation error",
                                        "transport retry counter exceeded",
                                        "RNR retry counter exceeded",
                                        "local RDD violation error",
                                        "remote invalid RD request",
                                        "aborted error",
                                        "invalid EE context number",
                                        "invalid EE context state",
                                        "fatal error",
                                        "response timeout error",
                                        "general error",
                                        "TM error",
                                        "TM software rendezvous"};
    return NAME_OF(names, status);
}

EXPORTED const char *ibv_event_type_str(enum ibv_event_type type)
{
    static const char *const names[] = {"CQ error",
                                        "local work queue catastrophic error",
                                        "invalid request local work queue error",
                                        "local access violation work queue error",
                                        "communication established",
                                        "send queue drained",
                                        "path migrated",
                                        "path migration request error",
                                        "local catastrophic error",
                                        "port active",
                                        "port error",
                                        "LID change",
                                        "P_Key change",
                                        "SM change",
                                        "SRQ catastrophic error",
                                        "SRQ limit reached",
                                        "last WQE reached",
                                        "client reregistration",
                                        "GID table change",
                                        "WQ fatal"};
    return NAME_OF(names, type);
}

EXPORTED const char *ibv_node_type_str(enum ibv_node_type type)
{
    static const char *const names[] = {NULL,
                                        "InfiniBand channel adapter",
                                        "InfiniBand switch",
                                        "InfiniBand router",
                                        "iWARP NIC",
                                        "usNIC",
                                        "usNIC UDP",
                                        "unspecified"};
    return NAME_OF(names, type);
}

EXPORTED const char *ibv_port_state_str(enum ibv_port_state state)
{
    static const char *const names[] = {"no state change (NOP)", "down", "init", "armed", "active",
                                        "active defer"};
    return NAME_OF(names, state);
}

EXPORTED const char *ibv_wr_opcode_str(enum ibv_wr_opcode opcode)
{
    static const char *const names[] = {"rdma-write",
                                        "rdma-write-with-imm",
                                        "send",
                                        "send-with-imm",
                                        "rdma-read",
                                        "atomic-cmp-and-swp",
                                        "atomic-fetch-and-add",
                                        "local-inv",
                                        "bind-mw",
                                        "send-with-inv",
                                        "tso",
                                        "driver1",
                                        [14] = "flush",
                                        "atomic-write"};
    return NAME_OF(names, opcode);
}

/* By enum ibv_rate: the rate of signalling, and its multiple of 2.5 Gbit/s if it has one. */
static const struct rate {
    int megabits, multiple;
} rates[] = {{-1, -1},     {-1, -1},      {2500, 1},     {10000, 4},    {30000, 12},
             {5000, 2},    {20000, 8},    {40000, 16},   {60000, 24},   {80000, 32},
             {120000, 48}, {14062, -1},   {56250, -1},   {112500, -1},  {168750, -1},
             {25781, -1},  {103125, -1},  {206250, -1},  {309375, -1},  {28125, 11},
             {53125, 20},  {425000, 160}, {637500, 240}, {850000, 320}, {1275000, 480}};

EXPORTED int ibv_rate_to_mbps(enum ibv_rate rate)
{
    return (size_t)rate < COUNT(rates) ? rates[rate].megabits : -1;
}

EXPORTED int ibv_rate_to_mult(enum ibv_rate rate)
{
    return (size_t)rate < COUNT(rates) ? rates[rate].multiple : -1;
}

static enum ibv_rate rate_with(int (*measure)(enum ibv_rate), int value)
{
    for (unsigned rate = 0; rate < COUNT(rates); rate++)
        if (measure(rate) == value)
            return rate;
    return IBV_RATE_MAX;
}

EXPORTED enum ibv_rate mbps_to_ibv_rate(int megabits)
{
    return rate_with(ibv_rate_to_mbps, megabits);
}

EXPORTED enum ibv_rate mult_to_ibv_rate(int multiple)
{
    return rate_with(ibv_rate_to_mult, multiple);
}
