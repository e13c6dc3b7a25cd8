/* Measuring links, and deciding how much each one takes. */
#include "session.h"

#define UNMEASURED_RATE 1.0 /* bytes a nanosecond: about one DMA ring */
/* A smaller stripe shows the speed of the CPUs, and not that of its rail. */
#define LEAST_MEASURED (LEAST_SHARE / 4)
#define FIRST_WINDOW (4 * LEAST_SHARE)
#define RATE_MEMORY (20 * MILLISECOND)
#define TWO_WAY_QUEUE (3 * MILLISECOND)
#define WIDEST_QUEUE (8 * MILLISECOND)
#define REMEASURE_AFTER (100 * MILLISECOND)
#define RING_FRAME_BYTES (LEAST_SHARE / 4)
#define SPARE_FRAMES 16u
#define STILL_RISING 1.02
#define HAS_FALLEN 0.85
/* So that a steady flow, which may be a starved one, is widened about every two seconds. */
#define EXPECTED_GROWTH 1.0008

static double rate_of(const struct flow *flow)
{
    return flow->rate > 0 ? flow->rate : UNMEASURED_RATE;
}

/* ---- DMA rings. Each carries one end's stripes and its answers to the other's, so an end's own
 * stripes get half, less some frames for probes and goodbyes. ---- */

static unsigned ring_share(const struct link *link)
{
    return (unsigned)(larger(link->traits.ring_frames, 2 * SPARE_FRAMES) - SPARE_FRAMES) / 2;
}

uint64_t pacing_ring_bytes(const struct link *link)
{
    return link->traits.ring_frames ? ring_share(link) * RING_FRAME_BYTES : UINT64_MAX;
}

/* How many frames these bytes take, with headers and the records of an encrypted rail. */
unsigned pacing_ring_frames(const struct link *link, uint64_t nbytes)
{
    nbytes += nbytes / 256 + RING_FRAME_BYTES / 16;
    return link->traits.ring_frames ? (unsigned)(nbytes / RING_FRAME_BYTES) + 1 : 0;
}

/* Whether a stripe fits. Bulk leaves room for small ones. One cut for a larger ring goes alone. */
bool pacing_fits_ring(const struct link *link, uint64_t nbytes)
{
    if (!link->ring_load)
        return true;
    unsigned frames = pacing_ring_frames(link, nbytes), share = ring_share(link);
    return link->ring_load + frames <= (frames > 1 ? share - share / 8 : share);
}

/* ---- Windows ---- */

/* The link's window. A new rail's grows by what it delivers, since it may be very slow. */
static uint64_t window_of(const struct link *link, enum direction direction)
{
    const struct flow *flow = &link->flows[direction];
    uint64_t planned = link->window_bytes ? link->window_bytes : 4 * link->stripe_bytes;
    /* With traffic both ways, each end's answers wait in the other's queue, and the end with the
     * smaller window starves. So both take the same, from the rate of the faster. */
    if (4 * flow->oncoming_rate > flow->rate) {
        double rate = flow->oncoming_rate > flow->rate ? flow->oncoming_rate : flow->rate;
        planned = clamp((uint64_t)(rate * (double)TWO_WAY_QUEUE), planned, 8 * planned);
    } else if (flow->is_widened) {
        planned = clamp((uint64_t)(flow->rate * (double)WIDEST_QUEUE), planned, 5 * planned / 2);
    }
    return smaller(smaller(planned, pacing_ring_bytes(link)), FIRST_WINDOW + flow->lifetime_bytes);
}

/* Small stripes have a window of their own, so that they pass between the large ones. */
bool pacing_has_room(const struct link *link, enum direction direction)
{
    return link_is_usable(link) && link->flows[direction].small_bytes < window_of(link, direction);
}

uint64_t pacing_finish_ns(const struct link *link, enum direction direction, uint64_t nbytes)
{
    const struct flow *flow = &link->flows[direction];
    return link->rtt + link->traits.handicap_ns +
           (uint64_t)((double)(flow->bytes + nbytes) / rate_of(flow));
}

struct link *pacing_quickest(const struct session *session, enum direction direction,
                             uint64_t nbytes, bool needs_room)
{
    struct link *quickest = NULL;
    uint64_t soonest = NEVER;
    for (unsigned at = 0; at < session->link_count; at++) {
        struct link *link = session->links[at];
        if (!(needs_room ? pacing_has_room(link, direction) : link_is_usable(link)))
            continue;
        uint64_t finish = pacing_finish_ns(link, direction, nbytes);
        if (!quickest || finish < soonest) {
            quickest = link;
            soonest = finish;
        }
    }
    return quickest;
}

/* The part of the backlog with which this link would finish when all the others do. */
static uint64_t fair_share(const struct link *link, enum direction direction)
{
    const struct session *session = link->session;
    double bytes = (double)session->backlog[direction], rate = 0;
    for (unsigned at = 0; at < session->link_count; at++) {
        if (link_is_usable(session->links[at])) {
            bytes += (double)session->links[at]->flows[direction].bytes;
            rate += rate_of(&session->links[at]->flows[direction]);
        }
    }
    const struct flow *flow = &link->flows[direction];
    double share = bytes * rate_of(flow) / rate - (double)flow->bytes;
    return share <= 0 ? 0 : share >= TBR_MAX_STRIPE ? TBR_MAX_STRIPE : (uint64_t)share;
}

/* One stall of a busy host makes a stripe look slow, so no link is judged by its first alone. */
static bool is_untried(const struct flow *flow)
{
    return flow->lifetime_bytes <= FIRST_WINDOW;
}

/* A link that looks slow gets no stripes, and so could never show that it has recovered. */
static bool deserves_a_trial(const struct link *link, enum direction direction)
{
    const struct flow *flow = &link->flows[direction];
    uint64_t pause = larger(REMEASURE_AFTER, 200 * pacing_finish_ns(link, direction, LEAST_SHARE));
    bool is_due = link->session->now - flow->delivered_at > smaller(pause, 5 * SECOND);
    return !flow->bytes && (is_due || is_untried(flow));
}

/* The link for a stripe that follows `last`, or NULL if none has room. On the same link it need not
 * be held, and shares a system call, so it leaves only for one that is clearly quicker. */
struct link *pacing_next_in_chain(const struct session *session, const struct stripe *last,
                                  uint64_t nbytes)
{
    struct link *same = last && last->link && pacing_has_room(last->link, PUSH) ? last->link : NULL;
    if (same && nbytes < LEAST_MEASURED)
        return same;
    for (unsigned at = 0; last && nbytes >= LEAST_SHARE && at < session->link_count; at++)
        if (link_is_usable(session->links[at]) && deserves_a_trial(session->links[at], PUSH))
            return session->links[at];
    struct link *quickest = pacing_quickest(session, PUSH, nbytes, true);
    bool stays = same && pacing_finish_ns(same, PUSH, nbytes) <
                             pacing_finish_ns(quickest, PUSH, nbytes + LEAST_SHARE / 2);
    return stays ? same : quickest;
}

/* How many bytes of the backlog the link should take now. */
uint64_t pacing_share(const struct link *link, enum direction direction)
{
    const struct session *session = link->session;
    const struct flow *flow = &link->flows[direction];
    uint64_t backlog = session->backlog[direction];
    if (!backlog)
        return 0;
    uint64_t window = window_of(link, direction);
    if (flow->bytes - flow->small_bytes >= window || !link_is_usable(link) ||
        !stripes_have_room(session, true))
        return 0;
    /* Bulk must not keep taking the room that a queued stripe waits for. */
    const struct stripe *queued = LIST_FIRST(&link->queued, struct stripe, node);
    if (queued && !pacing_fits_ring(link, stripe_cost(queued)))
        return 0;
    uint64_t share = fair_share(link, direction);
    if (share < LEAST_SHARE) {
        if (pacing_quickest(session, direction, smaller(backlog, LEAST_SHARE), false) != link &&
            !deserves_a_trial(link, direction))
            return 0;
        share = LEAST_SHARE;
    }
    share = smaller(share, smaller(link->stripe_bytes, larger(window / 2, LEAST_SHARE)));
    /* Whole pages, or on a small scale whole elements of any type. */
    share &= ~(uint64_t)(share >= LEAST_SHARE ? LEAST_SHARE / 4 - 1 : 15);
    /* A DMA ring moves frames of a page, so there the stripe's header comes out of the last one. */
    share -= link->traits.lossy ? LEAST_SHARE / 256 : 0;
    /* An operation's last stripe may be a little longer than the share. */
    return pacing_fits_ring(link, smaller(share + LEAST_SHARE / 2, backlog)) ? share : 0;
}

static void fade(struct flow *flow, unsigned divisor)
{
    flow->delivered /= divisor;
    flow->busy_ns /= divisor;
}

/* Oncoming traffic of other connections shows only as a fall in the rate. So the window of a flow
 * that is new or has slowed is widened, for as long as that raises its rate. */
static void review_widening(struct flow *flow)
{
    if (flow->is_widened) {
        flow->is_widened = flow->rate > STILL_RISING * flow->expected_rate;
        flow->expected_rate = flow->rate;
    } else if (!flow->expected_rate || flow->rate < HAS_FALLEN * flow->expected_rate) {
        flow->is_widened = true;
        flow->expected_rate = flow->rate;
    } else {
        flow->expected_rate *= EXPECTED_GROWTH;
    }
}

/* The rate counts only the time when the link had work, so pauses do not lower it. */
static void measure(struct link *link, struct flow *flow, uint64_t nbytes, uint64_t busy_ns)
{
    if (link->session->now - flow->delivered_at > REMEASURE_AFTER)
        fade(flow, 4);
    flow->delivered += nbytes;
    flow->busy_ns += busy_ns;
    flow->delivered_at = link->session->now;
    flow->rate = (double)(flow->delivered + 1) / (double)(flow->busy_ns + 1);
    if (flow->busy_ns > RATE_MEMORY) {
        review_widening(flow);
        fade(flow, 2);
    }
    link->session->measured = true;
}

/* Updates the round trip. It falls fast and rises slowly, since a thread may have slept. */
void pacing_round_trip(struct link *link, uint64_t sample_ns)
{
    if (!link->rtt)
        link->rtt = sample_ns;
    else if (sample_ns < link->rtt)
        link->rtt = (link->rtt + sample_ns) / 2;
    else
        link->rtt += (smaller(sample_ns, 4 * link->rtt) - link->rtt) / 8;
}

void pacing_delivered(struct link *link, const struct stripe *stripe)
{
    struct flow *flow = &link->flows[stripe_direction(stripe)];
    uint64_t now = link->session->now, age = now - stripe->since;
    flow->lifetime_bytes += stripe->nbytes;
    if (stripe->frame.flags & FLAG_DELAYED_ACK)
        return;
    link->delay = (7 * link->delay + age) / 8;
    if (stripe->led_the_way && stripe->nbytes >= LEAST_SHARE && is_untried(flow))
        fade(flow, 4);
    if (!stripe->is_small || stripe->nbytes >= (stripe->led_the_way ? LEAST_SHARE : LEAST_MEASURED))
        measure(link, flow, stripe->nbytes, smaller(age, now - flow->delivered_at));
    else if (stripe->led_the_way)
        pacing_round_trip(link, age);
}

void pacing_survey(struct link *link)
{
    uint64_t elapsed = link->session->now - link->surveyed_at;
    if (elapsed < RATE_MEMORY / 8)
        return;
    link->surveyed_at = link->session->now;
    for (enum direction direction = PUSH; direction < DIRECTIONS; direction++) {
        struct flow *flow = &link->flows[direction];
        uint64_t total = direction == PUSH ? link->stats.bytes_received : link->stats.bytes_sent;
        flow->oncoming_rate = (double)(total - flow->oncoming_bytes) / (double)elapsed;
        flow->oncoming_bytes = total;
    }
}

void pacing_wasted(struct link *link, enum direction direction, uint64_t busy_ns)
{
    struct flow *flow = &link->flows[direction];
    if (flow->bytes >= LEAST_SHARE)
        measure(link, flow, flow->delivered ? 0 : LEAST_SHARE, busy_ns);
}
