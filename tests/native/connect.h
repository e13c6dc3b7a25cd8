#ifndef TBR_CONNECT_H
#define TBR_CONNECT_H

#include <string.h>

#include "aiotbrdma_verbs.h"
#include "check.h"

/* From RESET to RTS, with every right and endless patience. */
static inline void connect_queue_pair(tbr_qp *qp, const uint8_t *gid, uint32_t number)
{
    static const unsigned fields[] = {
        TBR_QP_PKEY_INDEX | TBR_QP_PORT | TBR_QP_ACCESS_FLAGS,
        TBR_QP_AV | TBR_QP_PATH_MTU | TBR_QP_DEST_QPN | TBR_QP_RQ_PSN | TBR_QP_MAX_DEST_RD_ATOMIC |
            TBR_QP_MIN_RNR_TIMER,
        TBR_QP_TIMEOUT | TBR_QP_RETRY_CNT | TBR_QP_RNR_RETRY | TBR_QP_SQ_PSN |
            TBR_QP_MAX_QP_RD_ATOMIC,
    };
    struct tbr_qp_attr attr = {.qp_access_flags = 15,
                               .port_num = 1,
                               .path_mtu = 1,
                               .dest_qp_num = number,
                               .rnr_retry = 7,
                               .is_global = 1};
    memcpy(attr.dgid, gid, sizeof attr.dgid);
    for (attr.qp_state = TBR_QPS_INIT; attr.qp_state <= TBR_QPS_RTS; attr.qp_state++)
        CHECK(!tbr_qp_modify(qp, &attr, TBR_QP_STATE | fields[attr.qp_state - TBR_QPS_INIT]));
}

static inline void open_for_datagrams(tbr_qp *qp, uint32_t qkey)
{
    static const unsigned fields[] = {TBR_QP_PKEY_INDEX | TBR_QP_PORT | TBR_QP_QKEY, 0,
                                      TBR_QP_SQ_PSN};
    struct tbr_qp_attr attr = {.port_num = 1, .qkey = qkey};
    for (attr.qp_state = TBR_QPS_INIT; attr.qp_state <= TBR_QPS_RTS; attr.qp_state++)
        CHECK(!tbr_qp_modify(qp, &attr, TBR_QP_STATE | fields[attr.qp_state - TBR_QPS_INIT]));
}

static inline tbr_ah *address_handle(tbr_pd *pd, const uint8_t *gid)
{
    struct tbr_ah_attr attr = {.is_global = 1, .port_num = 1};
    memcpy(attr.dgid, gid, sizeof attr.dgid);
    return tbr_ah_new(pd, &attr);
}

#endif
