/* What rdma_cm and asynchronous events do, errors included, as lines of text. The same program runs
 * on Soft-RoCE and on our libraries. Usage: cm_scenarios CLIENT_ADDRESS SERVER_ADDRESS */
#include <arpa/inet.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

_Thread_local uint64_t seed, random_state;

enum { PATIENCE_MS = 30000, QUIET_MS = 100, GRH_BYTES = 40 };

static const char *hosts[2];
static struct rdma_event_channel *near, *far;
static struct rdma_cm_id *listener, *client, *server;
static struct rdma_cm_event last;
static char memory[256], secret[255] = "private";

static void say(const char *what, int result)
{
    printf("  %s: %s\n", what, result ? strerrorname_np(result < 0 ? errno : result) : "ok");
}
#define SAY(call) say(#call, call)

static struct sockaddr *address(const char *host, __be16 port)
{
    static struct sockaddr_in two[2];
    static int turn;
    struct sockaddr_in *made = &two[turn++ % 2];
    *made = (struct sockaddr_in){AF_INET, port, .sin_addr = {inet_addr(host)}};
    return (struct sockaddr *)made;
}

static bool is_readable(int fd, int patience_ms)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, patience_ms);
}

/* The wait after a connection's end has no stated length, so its event is passed over. */
static struct rdma_cm_event *take(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *event;
    CHECK(is_readable(channel->fd, PATIENCE_MS) && !rdma_get_cm_event(channel, &event));
    if (event->event != RDMA_CM_EVENT_TIMEWAIT_EXIT)
        return event;
    rdma_ack_cm_event(event);
    return take(channel);
}

static void hear(struct rdma_event_channel *channel)
{
    struct rdma_cm_event *event = take(channel);
    const struct rdma_conn_param *terms = &event->param.conn;
    printf("  %s %s %d", channel == near ? "client" : "server", rdma_event_str(event->event),
           event->status);
    if (terms->private_data_len && *(const char *)terms->private_data)
        printf(" '%s' of %d", (const char *)terms->private_data, terms->private_data_len);
    if (event->id->qp_type == IBV_QPT_RC && terms->qp_num)
        printf(" resources %d depth %d retries %d %d", terms->responder_resources,
               terms->initiator_depth, terms->retry_count, terms->rnr_retry_count);
    printf("\n");
    last = *event;
    if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        server = event->id;
        CHECK(event->listen_id == listener && server->context == &listener && server->verbs);
        CHECK(rdma_get_dst_port(server) == rdma_get_src_port(client));
        CHECK(!memcmp(rdma_get_local_addr(server), rdma_get_peer_addr(client), 8));
    }
    CHECK(!rdma_ack_cm_event(event));
}

static void make_pair(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr init = {.cap = {4, 4, 1, 1, 0}, .qp_type = id->qp_type};
    CHECK(!rdma_create_qp(id, NULL, &init));
}

static void show_pair(const char *whose, struct ibv_qp *qp)
{
    struct ibv_qp_attr attr;
    CHECK(!ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    printf("  %s in state %d\n", whose, attr.qp_state);
}

static void begin(const char *name, enum rdma_port_space space)
{
    printf("%s\n", name);
    CHECK((near = rdma_create_event_channel()) && (far = rdma_create_event_channel()));
    CHECK(!rdma_create_id(far, &listener, &listener, space));
    CHECK(!rdma_bind_addr(listener, address(hosts[1], 0)) && !rdma_listen(listener, 4));
    CHECK(!rdma_create_id(near, &client, NULL, space));
    CHECK(!rdma_resolve_addr(client, address(hosts[0], 0),
                             address(hosts[1], rdma_get_src_port(listener)), PATIENCE_MS));
    rdma_ack_cm_event(take(near));
    CHECK(!rdma_resolve_route(client, PATIENCE_MS));
    rdma_ack_cm_event(take(near));
}

static void destroy(struct rdma_cm_id **id)
{
    if (*id)
        rdma_destroy_ep(*id);
    *id = NULL;
}

static void end(void)
{
    destroy(&client), destroy(&server), destroy(&listener);
    rdma_destroy_event_channel(near);
    rdma_destroy_event_channel(far);
}

static struct rdma_conn_param *terms(uint8_t private_bytes, uint8_t resources, uint8_t depth)
{
    static struct rdma_conn_param made;
    made = (struct rdma_conn_param){secret, private_bytes,    resources,
                                    depth,  .retry_count = 6, .rnr_retry_count = 5};
    return &made;
}

static void request(void)
{
    make_pair(client);
    CHECK(!rdma_connect(client, terms(8, 3, 2)));
    hear(far);
}

static void establish(void)
{
    request();
    make_pair(server);
    CHECK(!rdma_accept(server, terms(8, 2, 1)));
    hear(near), hear(far);
}

static void complete(struct rdma_cm_id *id, bool receives)
{
    struct ibv_wc completion;
    CHECK((receives ? rdma_get_recv_comp : rdma_get_send_comp)(id, &completion) == 1);
    printf("  %s: %s", receives ? "receive" : "request", ibv_wc_status_str(completion.status));
    printf(receives && !completion.status ? " of %u\n" : "\n", completion.byte_len);
}

static void move_data(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
    struct ibv_mr *source = rdma_reg_msgs(from, memory, sizeof memory);
    struct ibv_mr *target = ibv_reg_mr(to->pd, memory, sizeof memory, 7);
    strcpy(memset(memory, 0, sizeof memory), "data");
    CHECK(!rdma_post_recv(to, NULL, memory + 16, 16, target));
    CHECK(!rdma_post_send(from, NULL, memory, 5, source, IBV_SEND_SIGNALED));
    complete(from, false), complete(to, true);
    CHECK(!rdma_post_write(from, NULL, memory, 5, source, IBV_SEND_SIGNALED, (uintptr_t)memory + 32,
                           target->rkey));
    complete(from, false);
    CHECK(!rdma_post_read(from, NULL, memory + 48, 5, source, IBV_SEND_SIGNALED, (uintptr_t)memory,
                          target->rkey));
    complete(from, false);
    printf("  memory: %s %s %s\n", memory + 16, memory + 32, memory + 48);
    CHECK(!rdma_dereg_mr(source) && !rdma_dereg_mr(target));
}

/* ---- Connections ---- */

static void connect_and_part(void)
{
    begin(__func__, RDMA_PS_TCP);
    establish();
    show_pair("client", client->qp), show_pair("server", server->qp);
    move_data(client, server), move_data(server, client);
    SAY(rdma_disconnect(client));
    hear(far);
    show_pair("client", client->qp), show_pair("server", server->qp);
    SAY(rdma_disconnect(server));
    hear(near);
    show_pair("server", server->qp);
    end();
}

static void vanish_when_connected(void)
{
    begin(__func__, RDMA_PS_TCP);
    establish();
    destroy(&server);
    hear(near);
    SAY(rdma_disconnect(client));
    end();
}

static void reject(void)
{
    begin(__func__, RDMA_PS_TCP);
    request();
    SAY(rdma_reject(server, secret, 149));
    SAY(rdma_reject(server, secret, 148));
    hear(near);
    show_pair("client", client->qp);
    end();
}

static void destroy_the_request(void)
{
    begin(__func__, RDMA_PS_TCP);
    request();
    destroy(&server);
    hear(near);
    end();
}

static void destroy_the_listener_with_a_request_waiting(void)
{
    begin(__func__, RDMA_PS_TCP);
    make_pair(client);
    CHECK(!rdma_connect(client, NULL) && is_readable(far->fd, PATIENCE_MS));
    destroy(&listener);
    hear(near);
    printf("  the server's channel is %s\n", is_readable(far->fd, 0) ? "readable" : "empty");
    end();
}

static void give_up_asking(void)
{
    begin(__func__, RDMA_PS_TCP);
    request();
    make_pair(server);
    destroy(&client);
    printf("  the server's channel is %s\n",
           is_readable(far->fd, 10 * QUIET_MS) ? "readable" : "empty");
    SAY(rdma_accept(server, NULL));
    end();
}

static void nobody_listens(void)
{
    begin(__func__, RDMA_PS_TCP);
    destroy(&listener);
    make_pair(client);
    CHECK(!rdma_connect(client, NULL));
    hear(near);
    end();
}

static struct ibv_qp *own_pair(struct rdma_cm_id *id)
{
    struct ibv_cq *cq = ibv_create_cq(id->verbs, 4, NULL, NULL, 0);
    return ibv_create_qp(
        id->pd, &(struct ibv_qp_init_attr){
                    .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC});
}

static void bring_up(struct rdma_cm_id *id, struct ibv_qp *qp)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;
        CHECK(!rdma_init_qp_attr(id, &attr, &mask) && !ibv_modify_qp(qp, &attr, mask));
        printf("  to state %d with mask %x\n", state, mask);
    }
}

static void bring_own_pairs(void)
{
    begin(__func__, RDMA_PS_TCP);
    struct rdma_conn_param param = *terms(0, 1, 1);
    struct ibv_qp *ours = own_pair(client), *theirs;
    param.qp_num = ours->qp_num;
    CHECK(!rdma_connect(client, &param));
    hear(far);
    CHECK(last.param.conn.qp_num == ours->qp_num);
    bring_up(server, theirs = own_pair(server));
    param.qp_num = theirs->qp_num;
    CHECK(!rdma_accept(server, &param));
    hear(near);
    bring_up(client, ours);
    SAY(rdma_establish(client));
    hear(far);
    end();
}

static void migrate(void)
{
    begin(__func__, RDMA_PS_TCP);
    establish();
    CHECK(!rdma_disconnect(server) && is_readable(near->fd, PATIENCE_MS));
    SAY(rdma_migrate_id(client, far));
    printf("  the old channel is %s\n", is_readable(near->fd, 0) ? "readable" : "empty");
    hear(far);
    CHECK(last.id == client);
    end();
}

static void refusals(void)
{
    struct rdma_cm_id *id;
    int mask;
    begin(__func__, RDMA_PS_TCP);
    CHECK(!rdma_create_id(near, &id, NULL, RDMA_PS_TCP));
    /* With no device, the system's library would crash. */
    CHECK(!rdma_bind_addr(id, address(hosts[0], 0)));
    SAY(rdma_resolve_route(id, 10));
    SAY(rdma_connect(id, terms(0, 0, 0)));
    SAY(rdma_accept(id, terms(0, 0, 0)));
    SAY(rdma_reject(id, NULL, 0));
    SAY(rdma_disconnect(id));
    SAY(rdma_init_qp_attr(id, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, &mask));
    SAY(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &mask, sizeof mask));
    SAY(rdma_set_option(id, RDMA_OPTION_ID, 99, &mask, sizeof mask));
    destroy(&id);
    CHECK(!rdma_create_id(near, &id, NULL, RDMA_PS_TCP));
    SAY(rdma_bind_addr(id, address("198.51.100.1", 0)));
    SAY(rdma_bind_addr(id, rdma_get_local_addr(listener)));
    SAY(rdma_bind_addr(id, address("0.0.0.0", 0)));
    printf("  it has %s, and %s\n", id->verbs ? "a device" : "no device",
           rdma_get_src_port(id) ? "a port" : "no port");
    SAY(rdma_bind_addr(id, address("0.0.0.0", 0)));
    destroy(&id);
    CHECK(!rdma_create_id(near, &id, NULL, RDMA_PS_TCP));
    SAY(rdma_bind_addr(id, address("127.0.0.1", 0)));
    printf("  it has %s\n", id->verbs ? "a device" : "no device");
    destroy(&id);
    SAY(rdma_listen(client, 1));
    SAY(rdma_disconnect(client));
    make_pair(client);
    SAY(rdma_connect(client, terms(0, 200, 0)));
    SAY(rdma_connect(client, terms(57, 0, 0)));
    end();
}

static void datagram_service(void)
{
    begin(__func__, RDMA_PS_UDP);
    request();
    make_pair(server);
    struct ibv_mr *target = rdma_reg_msgs(server, memory, sizeof memory);
    struct ibv_mr *source = rdma_reg_msgs(client, secret, sizeof secret);
    CHECK(!rdma_post_recv(server, NULL, memory, sizeof memory, target));
    CHECK(!rdma_accept(server, terms(8, 0, 0)));
    hear(near);
    struct ibv_ah *ah = ibv_create_ah(client->pd, &last.param.ud.ah_attr);
    CHECK(ah && last.param.ud.qkey == RDMA_UDP_QKEY);
    CHECK(!rdma_post_ud_send(client, NULL, secret, 8, source, IBV_SEND_SIGNALED, ah,
                             last.param.ud.qp_num));
    complete(client, false), complete(server, true);
    printf("  memory: %s\n", memory + GRH_BYTES);
    CHECK(!ibv_destroy_ah(ah) && !rdma_dereg_mr(source) && !rdma_dereg_mr(target));
    end();
    begin("datagram_service_is_refused", RDMA_PS_UDP);
    request();
    CHECK(!rdma_reject(server, NULL, 0));
    hear(near);
    end();
}

static void *accept_one(void *unused)
{
    CHECK(!rdma_get_request(listener, &server) && server->qp && !rdma_accept(server, NULL));
    return unused;
}

static void endpoints(void)
{
    struct rdma_addrinfo *here, *there,
        hints = {.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP};
    struct ibv_qp_init_attr one = {.cap = {4, 4, 1, 1, 0}}, other = one;
    pthread_t thread;
    char port[8];
    printf("%s\n", __func__);
    CHECK(!rdma_getaddrinfo(hosts[1], "0", &hints, &there));
    CHECK(!rdma_create_ep(&listener, there, NULL, &one) && !rdma_listen(listener, 1));
    sprintf(port, "%d", ntohs(rdma_get_src_port(listener)));
    hints = (struct rdma_addrinfo){.ai_port_space = RDMA_PS_TCP,
                                   .ai_src_len = sizeof(struct sockaddr_in),
                                   .ai_src_addr = address(hosts[0], 0)};
    CHECK(!rdma_getaddrinfo(hosts[1], port, &hints, &here));
    printf("  family %d, type %d, space %x\n", here->ai_family, here->ai_qp_type,
           here->ai_port_space);
    CHECK(!rdma_create_ep(&client, here, NULL, &other) &&
          !pthread_create(&thread, NULL, accept_one, NULL));
    SAY(rdma_connect(client, NULL));
    pthread_join(thread, NULL);
    move_data(client, server);
    destroy(&client), destroy(&server), destroy(&listener);
    other = (struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}};
    CHECK(!rdma_create_ep(&client, here, NULL, &other));
    SAY(rdma_connect(client, NULL));
    destroy(&client);
    rdma_freeaddrinfo(here), rdma_freeaddrinfo(there);
}

/* ---- Events, and their acknowledgement ---- */

static atomic_bool is_destroyed;

#define DESTROYER(name, call) \
    static void *name(void *subject) \
    { \
        CHECK(!call(subject)); \
        is_destroyed = true; \
        return NULL; \
    }
DESTROYER(destroy_id, rdma_destroy_id)
DESTROYER(destroy_qp, ibv_destroy_qp)
DESTROYER(destroy_srq, ibv_destroy_srq)

static pthread_t start_destroying(void *(*destroyer)(void *), void *subject)
{
    pthread_t thread;
    is_destroyed = false;
    CHECK(!pthread_create(&thread, NULL, destroyer, subject));
    usleep(QUIET_MS * 1000);
    printf("  destroying %s\n", is_destroyed ? "returns at once" : "waits for the acknowledgement");
    return thread;
}

static void an_id_outlives_its_event(void)
{
    begin(__func__, RDMA_PS_TCP);
    request();
    CHECK(!rdma_reject(server, NULL, 0));
    struct rdma_cm_event *event = take(near);
    rdma_destroy_qp(client);
    pthread_t thread = start_destroying(destroy_id, client);
    rdma_ack_cm_event(event);
    pthread_join(thread, NULL);
    client = NULL;
    end();
}

static bool hear_device(struct ibv_context *context, struct ibv_async_event *event, int patience_ms)
{
    bool has_come =
        is_readable(context->async_fd, patience_ms) && !ibv_get_async_event(context, event);
    printf("  device: %s\n", has_come ? ibv_event_type_str(event->event_type) : "no event");
    return has_come;
}

static void a_shared_queue_tells_of_its_limit_and_last_entry(void)
{
    struct ibv_async_event limit, last_entry;
    struct ibv_srq_attr attr = {.srq_limit = 2};
    begin(__func__, RDMA_PS_TCP);
    request();
    CHECK(!rdma_create_srq(server, NULL, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}}));
    make_pair(server);
    struct ibv_mr *source = rdma_reg_msgs(client, memory, 8),
                  *target = rdma_reg_msgs(server, memory + 8, 8);
    for (int at = 0; at < 3; at++)
        CHECK(!rdma_post_recv(server, NULL, memory + 8, 8, target));
    CHECK(!ibv_modify_srq(server->srq, &attr, IBV_SRQ_LIMIT) && !rdma_accept(server, NULL));
    hear(near), hear(far);
    for (int at = 0; at < 3; at++) {
        CHECK(!rdma_post_send(client, NULL, memory, 8, source, IBV_SEND_SIGNALED));
        complete(client, false), complete(server, true);
        hear_device(server->verbs, &limit, at == 1 ? PATIENCE_MS : QUIET_MS);
        CHECK(!ibv_query_srq(server->srq, &attr));
        printf("  the limit is %u\n", attr.srq_limit);
    }
    CHECK(limit.element.srq == server->srq && !rdma_disconnect(server));
    bool has_last = hear_device(server->verbs, &last_entry, 10 * QUIET_MS);
    CHECK(!has_last || last_entry.element.qp == server->qp);
    pthread_t thread = start_destroying(destroy_qp, server->qp);
    if (has_last)
        ibv_ack_async_event(&last_entry);
    pthread_join(thread, NULL);
    thread = start_destroying(destroy_srq, server->srq);
    ibv_ack_async_event(&limit);
    pthread_join(thread, NULL);
    server->qp = NULL, server->srq = NULL;
    end();
}

int main(int count, char **arguments)
{
    CHECK(count == 3 && !setvbuf(stdout, NULL, _IOLBF, 0));
    hosts[0] = arguments[1], hosts[1] = arguments[2];
    connect_and_part();
    vanish_when_connected();
    reject();
    destroy_the_request();
    destroy_the_listener_with_a_request_waiting();
    give_up_asking();
    nobody_listens();
    bring_own_pairs();
    migrate();
    refusals();
    datagram_service();
    endpoints();
    an_id_outlives_its_event();
    a_shared_queue_tells_of_its_limit_and_last_entry();
    return 0;
}
