/* Rings in the caller's memory, which feed a send queue and drain its completion queue. */
#include "device.h"

enum { RUN = 512 };

static int post(const struct tbr_rings *rings, uint64_t index)
{
    struct tbr_sge sge;
    struct tbr_wr wr = {.sg_list = &sge, .num_sge = 1};
    if (rings->writes) {
        struct tbr_ring_write write = rings->writes[index];
        sge = (struct tbr_sge){rings->addr + write.local_offset, write.length, rings->lkey};
        wr.wr_id = write.wr_id;
        wr.send_flags = write.send_flags;
        wr.rkey = rings->rkey;
        wr.remote_addr = address_plus(rings->remote_addr, write.remote_offset);
    } else {
        struct tbr_ring_request request = rings->requests[index];
        sge = (struct tbr_sge){request.addr, request.length, request.lkey};
        wr = (struct tbr_wr){request.wr_id,
                             &sge,
                             1,
                             request.opcode,
                             request.send_flags,
                             request.imm_data,
                             request.rkey,
                             request.remote_addr,
                             request.compare_add,
                             request.swap};
    }
    /* Inline data is read with no key, and a slip in an array must not crash the process. */
    wr.send_flags &= ~(uint32_t)TBR_SEND_INLINE;
    return requester_post(rings->qp, &wr);
}

static int submit(const struct tbr_rings *rings)
{
    struct tbr_doorbell *doorbell = rings->doorbell;
    int error = 0;
    device_lock(rings->qp->device);
    while (doorbell->taken != doorbell->submitted && requester_has_room(rings->qp) &&
           !(error = post(rings, doorbell->taken & (rings->entries - 1))))
        /* The peer can start on these while the next are posted. */
        if (++doorbell->taken % RUN == 0)
            device_advance(rings->qp->device);
    device_unlock(rings->qp->device);
    return error;
}

int tbr_rings_ring(const struct tbr_rings *rings)
{
    struct tbr_doorbell *doorbell = rings->doorbell;
    if (doorbell->submitted - doorbell->taken > rings->entries ||
        doorbell->completed - doorbell->reaped > rings->entries)
        return refuse(ERANGE,
                      "the doorbell is out of step; `submitted` may lead `taken` by one ring "
                      "at most, and `reaped` may never lead `completed`");
    int error = doorbell->taken == doorbell->submitted ? 0 : submit(rings);
    if (error)
        return error;
    uint64_t first = doorbell->completed & (rings->entries - 1);
    uint64_t room = rings->entries - larger(first, doorbell->completed - doorbell->reaped);
    int count = tbr_cq_poll(rings->qp->send_cq, (int)room, rings->completions + first);
    doorbell->completed += count > 0 ? (unsigned)count : 0;
    return count < 0 ? -count : 0;
}
