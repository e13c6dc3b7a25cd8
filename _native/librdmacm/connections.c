/* Listening, connecting and parting. */
#include "manager.h"

enum { FOR_EVER = 7 };

/* The sizes are those of RoCE, so that what works here works on a card. */
uint8_t most_private_bytes(const struct id *id, enum message message)
{
    static const uint8_t reliable[] = {[REQUEST] = 56, [REPLY] = 196, [REJECTION] = 148};
    return is_reliable(id) ? reliable[message] : message == REQUEST ? 180 : 136;
}

static int set_private_data(const struct id *id, enum message message, struct host_terms *terms,
                            const void *bytes, uint8_t nbytes)
{
    if (nbytes > most_private_bytes(id, message))
        return fail(EINVAL);
    if (bytes)
        memcpy(terms->private_data, bytes, nbytes);
    return 0;
}

/* 255 asks for the most that is useful. */
static int set_depth(uint8_t *depth, uint8_t wanted, uint8_t useful)
{
    *depth = wanted == RDMA_MAX_INIT_DEPTH ? useful : wanted;
    return fail(*depth > TBR_MAX_RD_ATOMIC ? EINVAL : 0);
}

static int set_terms(struct id *id, enum message message, const struct rdma_conn_param *given)
{
    const struct ibv_qp *qp = id->cm.qp;
    const struct rdma_conn_param defaults = {.responder_resources = RDMA_MAX_RESP_RES,
                                             .initiator_depth = RDMA_MAX_INIT_DEPTH,
                                             .retry_count = FOR_EVER,
                                             .rnr_retry_count = FOR_EVER};
    const struct rdma_conn_param *param = given ? given : &defaults;
    struct host_terms terms = {
        .qp_num = qp ? qp->qp_num : param->qp_num,
        .flow_control = param->flow_control != 0,
        .retry_count = param->retry_count < FOR_EVER ? param->retry_count : FOR_EVER,
        .rnr_retry_count = param->rnr_retry_count < FOR_EVER ? param->rnr_retry_count : FOR_EVER,
        .srq = qp ? qp->srq != NULL : param->srq != 0,
        .port_space = id->ours.port_space};
    bool replies = message == REPLY;
    if (replies)
        terms.retry_count = 0;
    if (set_private_data(id, message, &terms, param->private_data, param->private_data_len) ||
        set_depth(&terms.responder_resources, param->responder_resources,
                  replies ? id->theirs.initiator_depth : TBR_MAX_RD_ATOMIC) ||
        set_depth(&terms.initiator_depth, param->initiator_depth,
                  replies ? id->theirs.responder_resources : TBR_MAX_RD_ATOMIC))
        return -1;
    id->ours = terms;
    id->has_terms = true;
    return 0;
}

EXPORTED int rdma_listen(struct rdma_cm_id *cm, int backlog)
{
    (void)backlog;
    struct sockaddr_in anywhere = {.sin_family = AF_INET};
    if (id_of(cm)->stage == NEW && rdma_bind_addr(cm, (struct sockaddr *)&anywhere))
        return -1;
    return id_of(cm)->stage == BOUND ? id_ask(id_of(cm), REQUEST_LISTEN, &(struct host_packet){0})
                                     : fail(EINVAL);
}

EXPORTED int rdma_connect(struct rdma_cm_id *cm, struct rdma_conn_param *param)
{
    struct id *id = id_of(cm);
    if (id->stage != HAS_ROUTE)
        return fail(EINVAL);
    if (set_terms(id, REQUEST, param))
        return -1;
    struct host_packet packet = {.local = address_packed(&cm->route.addr.src_addr),
                                 .remote = address_packed(&cm->route.addr.dst_addr),
                                 .terms = id->ours};
    return id_ask(id, REQUEST_CONNECT, &packet) ? -1 : events_await(id);
}

EXPORTED int rdma_accept(struct rdma_cm_id *cm, struct rdma_conn_param *param)
{
    struct id *id = id_of(cm);
    if (id->stage != HAS_PEER || id->has_accepted)
        return fail(EINVAL);
    if (set_terms(id, REPLY, param) || pair_connect(id))
        return -1;
    if (id_ask(id, REQUEST_ACCEPT, &(struct host_packet){.terms = id->ours})) {
        pair_fail(id);
        return -1;
    }
    id->has_accepted = true;
    return is_reliable(id) ? events_await(id) : 0;
}

EXPORTED int rdma_reject(struct rdma_cm_id *cm, const void *private_data, uint8_t nbytes)
{
    struct host_packet packet = {0};
    return set_private_data(id_of(cm), REJECTION, &packet.terms, private_data, nbytes)
               ? -1
               : id_ask(id_of(cm), REQUEST_REJECT, &packet);
}

EXPORTED int rdma_establish(struct rdma_cm_id *cm)
{
    return cm->qp ? fail(EINVAL) : id_ask(id_of(cm), REQUEST_ESTABLISH, &(struct host_packet){0});
}

/* The peer's word that it is ready is never lost. */
EXPORTED int rdma_notify(struct rdma_cm_id *cm, enum ibv_event_type event)
{
    return fail(id_of(cm)->stage == HAS_PEER && event == IBV_EVENT_COMM_EST ? 0 : EINVAL);
}

EXPORTED int rdma_disconnect(struct rdma_cm_id *cm)
{
    struct id *id = id_of(cm);
    if (!cm->verbs)
        return fail(EINVAL);
    pair_fail(id);
    return id_ask(id, REQUEST_DISCONNECT, &(struct host_packet){0}) ? -1 : events_await(id);
}

/* The device has no options to agree on. */

EXPORTED int rdma_set_local_ece(struct rdma_cm_id *cm, struct ibv_ece *ece)
{
    return fail(cm && ece && !ece->comp_mask ? 0 : EINVAL);
}

EXPORTED int rdma_get_remote_ece(struct rdma_cm_id *cm, struct ibv_ece *ece)
{
    if (!cm || !ece)
        return fail(EINVAL);
    *ece = (struct ibv_ece){0};
    return 0;
}

EXPORTED int rdma_reject_ece(struct rdma_cm_id *cm, const void *private_data, uint8_t nbytes)
{
    return rdma_reject(cm, private_data, nbytes);
}

/* ---- Endpoints: synchronous ids that come with their queue pair ---- */

static int open_passive(struct id *id, const struct rdma_addrinfo *info, struct ibv_pd *pd,
                        const struct ibv_qp_init_attr *init)
{
    id->cm.pd = pd;
    if (rdma_bind_addr(&id->cm, info->ai_src_addr) ||
        (init && !(id->for_requests = malloc(sizeof *init))))
        return -1;
    if (init) {
        *id->for_requests = *init;
        id->for_requests->qp_type = id->cm.qp_type;
    }
    return 0;
}

static int open_active(struct rdma_cm_id *cm, const struct rdma_addrinfo *info, struct ibv_pd *pd,
                       struct ibv_qp_init_attr *init)
{
    if (rdma_resolve_addr(cm, info->ai_src_addr, info->ai_dst_addr, 0) || rdma_resolve_route(cm, 0))
        return -1;
    if (!init)
        return 0;
    init->qp_type = cm->qp_type;
    return rdma_create_qp(cm, pd, init);
}

EXPORTED int rdma_create_ep(struct rdma_cm_id **made, struct rdma_addrinfo *info, struct ibv_pd *pd,
                            struct ibv_qp_init_attr *init)
{
    struct rdma_cm_id *cm;
    if (rdma_create_id(NULL, &cm, NULL, (enum rdma_port_space)info->ai_port_space))
        return -1;
    if (info->ai_qp_type)
        cm->qp_type = (enum ibv_qp_type)info->ai_qp_type;
    if (info->ai_flags & RAI_PASSIVE ? open_passive(id_of(cm), info, pd, init)
                                     : open_active(cm, info, pd, init)) {
        int error = errno;
        rdma_destroy_ep(cm);
        return fail(error);
    }
    *made = cm;
    return 0;
}

EXPORTED void rdma_destroy_ep(struct rdma_cm_id *cm)
{
    if (cm->qp)
        rdma_destroy_qp(cm);
    if (cm->srq)
        rdma_destroy_srq(cm);
    rdma_destroy_id(cm);
}

EXPORTED int rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **made)
{
    const struct ibv_qp_init_attr *init = id_of(listener)->for_requests;
    if (!id_of(listener)->is_synchronous)
        return fail(EINVAL);
    if (events_await(id_of(listener)))
        return -1;
    struct rdma_cm_event *event = listener->event;
    if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
        return fail(EINVAL);
    listener->event = NULL;
    event->id->event = event;
    struct ibv_qp_init_attr attr = init ? *init : (struct ibv_qp_init_attr){0};
    if (init && rdma_create_qp(event->id, listener->pd, &attr)) {
        int error = errno;
        rdma_destroy_id(event->id);
        return fail(error);
    }
    *made = event->id;
    return 0;
}
