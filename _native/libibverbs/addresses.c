/* Address handles. Making one looks for nobody: the first datagram does. */
#include <stdio.h>

#include "library.h"

void advise_on(const struct ibv_ah_attr *path)
{
    if (!path->is_global)
        fputs("aiotbrdma: peers are named by GID, so give the program a GID index: 0 or 1\n",
              stderr);
}

EXPORTED struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    struct tbr_ah_attr ours = {.is_global = attr->is_global,
                               .port_num = attr->port_num,
                               .sgid_index = own_gid_index(pd->context, attr->grh.sgid_index),
                               .flow_label = attr->grh.flow_label,
                               .hop_limit = attr->grh.hop_limit,
                               .traffic_class = attr->grh.traffic_class};
    memcpy(ours.dgid, attr->grh.dgid.raw, sizeof ours.dgid);
    advise_on(attr);
    struct ah *ah = malloc(sizeof *ah);
    if (!ah || check_owner(pd->context) || !(ah->own = tbr_ah_new(((struct pd *)pd)->own, &ours)))
        return fail_new(errno, ah);
    *ah = (struct ah){{pd->context, pd, 0}, ah->own, ours, NULL};
    return &ah->ibv;
}

EXPORTED int ibv_destroy_ah(struct ibv_ah *ah)
{
    if (check_owner(ah->context))
        return EIO;
    ah_forget_resolved((struct ah *)ah);
    tbr_ah_free(((struct ah *)ah)->own);
    free(ah);
    return 0;
}

/* The way back to the sender of a datagram. */
EXPORTED int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
                                 struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
    (void)context;
    *attr = (struct ibv_ah_attr){.port_num = port};
    if (!(wc->wc_flags & IBV_WC_GRH))
        return 0;
    uint32_t class_and_flow = be32toh(grh->version_tclass_flow);
    attr->is_global = 1;
    attr->grh =
        (struct ibv_global_route){grh->sgid, class_and_flow & 0xfffff, .hop_limit = grh->hop_limit,
                                  .traffic_class = (uint8_t)(class_and_flow >> 20)};
    return 0;
}

EXPORTED struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc,
                                              struct ibv_grh *grh, uint8_t port)
{
    struct ibv_ah_attr attr;
    ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr);
    return ibv_create_ah(pd, &attr);
}
