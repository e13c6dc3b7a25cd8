/* Constants as text. Only those that this device can report have one. */
#include "library.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define NAME_OF(names, value) \
    ((size_t)(value) < COUNT(names) && names[value] ? names[value] : "unknown")

EXPORTED const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return tbr_wc_meaning(status);
}

EXPORTED const char *ibv_event_type_str(enum ibv_event_type type)
{
    static const char *const names[] = {
        [IBV_EVENT_CQ_ERR] = "a completion queue has overflowed",
        [IBV_EVENT_QP_FATAL] = "a queue pair has lost its peer or a completion",
        [IBV_EVENT_QP_REQ_ERR] = "a queue pair has refused an invalid request",
        [IBV_EVENT_QP_ACCESS_ERR] = "a queue pair has refused an access",
    };
    return NAME_OF(names, type);
}

EXPORTED const char *ibv_node_type_str(enum ibv_node_type type)
{
    return type == IBV_NODE_CA ? "channel adapter" : "unknown";
}

EXPORTED const char *ibv_port_state_str(enum ibv_port_state state)
{
    return state == IBV_PORT_ACTIVE ? "active" : "unknown";
}
