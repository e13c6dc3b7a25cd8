/* The engine hosts the protocol core: it owns the threads, the locks, the clock and the rails.
 *
 * Each connection has one lock, which guards its session and is never held during I/O. The
 * engine's other locks are taken after it, and only one at a time. */
#ifndef TBR_ENGINE_H
#define TBR_ENGINE_H

#include "core/core.h"
#include "os/os.h"
#include "os/spin.h"
#include "rails/rail.h"
#include "util/table.h"

#define MAX_THREADS 32
#define GUARDS 61
#define MOST_DRIVEN 1024
/* Timers this close to due fire together. */
#define TICK_SLACK (200 * MICROSECOND)

/* A rail's place in a connection. Its address is its token in the poller. */
struct port {
    tbr_connection *connection;
    tbr_rail *rail; /* NULL when closed */
    struct link *link;
    int output_fd;      /* its own, so that the two directions can wake different threads */
    int nudge_fd;       /* always readable, for input that the rail's descriptor does not show */
    tbr_queue *watcher; /* whose poller has the rail's descriptor */
    unsigned users;     /* threads that use the rail without the lock */
    bool taken;         /* the caller knows this slot */
    bool reading, writing;
    bool untidy;     /* the rail has forgotten memory that is still registered */
    bool storing;    /* a read is still in progress in the device, with no thread in it */
    bool has_reader; /* a thread keeps reading, so nobody need be woken */
    bool input_armed, output_armed, nudged, is_sleeping;
    bool blocked;      /* the rail took less than it was given */
    bool rung;         /* its doorbell rang during a write */
    size_t read_bytes; /* since a thread last chose whether to spin */
    size_t unanswered; /* payload that was read without a pause, and with no write between */
    struct tbr_rail_stats last_stats;
};

/* Never freed before the engine, only reused: a late event finds a valid lock. */
struct tbr_connection {
    tbr_engine *engine;
    tbr_connection *older;
    _Atomic uint64_t deadline;
    atomic_bool in_use;

    pthread_mutex_t lock;
    pthread_cond_t calm;
    struct session *session;
    uint64_t tag, generation;
    unsigned busy;     /* reads and writes in progress */
    unsigned pausing;  /* callers that wait for `busy` to reach 0 */
    uint32_t deferred; /* a bit for each port that must call its driver, once the lock is free */
    bool is_doing_deferred; /* a thread does that now, and completions and events wait */
    bool released;
    uint64_t lease_end; /* while not 0, the caller's thread reads the rails */
    bool gathering;     /* the caller holds back small output until its next poll */
    /* These hold only with the lease. */
    bool is_watched;     /* by the driver's poller */
    bool caller_sleeps;  /* in that poller, or may soon */
    bool postpones_tick; /* the lease was just renewed, or given back */
    bool polls_output;   /* the caller itself tries again when a rail is full */
    bool defers_acks;    /* for the reply that the caller is expected to post */
    int replies_needed;  /* prompt replies still needed before acks are deferred */
    uint64_t message_at; /* when the caller read one that it has not yet replied to */
    struct list reported;
    struct port ports[TBR_MAX_RAILS];
    unsigned port_count; /* one past the last that was ever used */

    uint64_t small_reads, small_reads_since;
    tbr_queue *driver; /* the last queue that noted it as driven */

    tbr_queue *home;
    struct list event_node; /* under its home's done_lock */
};

/* Also reused and never freed, since it is woken after a connection's lock is released. */
struct tbr_queue {
    tbr_engine *engine;
    tbr_queue *older;
    atomic_bool in_use;
    int wake_fd, poller; /* the second has the first, and the ports that the caller watches */

    pthread_mutex_t done_lock;
    struct list done, events;
    atomic_bool has_done, caller_polls, caller_woken;

    /* Only the caller's thread uses these. */
    _Alignas(64) unsigned driven_count, spare_count, posts_since_poll;
    bool drives_bulk;
    tbr_connection *driven[MOST_DRIVEN]; /* it holds their leases, or gathers their output */
    uint64_t request_head, request_tail, completion_head, completion_tail;
    uint64_t last_user_data, last_posted;
    struct tbr_request requests[TBR_RING_ENTRIES];
    struct tbr_completion completions[TBR_RING_ENTRIES];
    struct op *spares[TBR_RING_ENTRIES]; /* retired operations, to be used again */
};

struct tbr_engine {
    int poller, timer_fd, stop_fd;
    tbr_queue *_Atomic newest_queue;
    tbr_connection *_Atomic newest;

    pthread_mutex_t threads_lock;
    pthread_t threads[MAX_THREADS];
    unsigned max_threads;
    atomic_uint thread_count, idle_threads;
    atomic_bool stopping;

    pthread_mutex_t timer_lock;
    _Atomic uint64_t next_tick;
    int latency_fd; /* /dev/cpu_dma_latency, until `latency_end` */
    uint64_t latency_end;

    pthread_mutex_t regions_lock;
    struct table regions;
    pthread_mutex_t guards[GUARDS];
};

/* connection.c */
void connection_lock(tbr_connection *connection);
/* Acts on all that changed under the lock. `serving` is a port whose output the caller sends. */
void connection_settle(tbr_connection *connection, const struct port *serving);
/* Does the deferred work, unlocks, and publishes completions. */
void connection_unlock(tbr_connection *connection);
/* Put these round a call that may wait for a driver. The lock is free between the two. */
void connection_begin_call(tbr_connection *connection);
void connection_end_call(tbr_connection *connection);
void connection_quiesce(tbr_connection *connection);
/* The spin that is long enough for an answer. */
uint64_t connection_spin(const tbr_connection *connection);
/* Whether the peer or a device may use memory between a rail's calls. */
void connection_stop_moving(tbr_connection *connection);
bool connection_lends(const tbr_connection *connection);
void connection_recall(tbr_connection *connection, const void *memory, size_t nbytes);
void connection_forget(tbr_connection *connection, const void *owner);
void connection_tick(tbr_connection *connection, uint64_t now);
/* Frees the session without waiting for goodbyes. The threads must have stopped. */
void connection_end_now(tbr_connection *connection);

/* port.c */
bool port_read(struct port *port);
bool port_write(struct port *port);
void port_stop_storing(struct port *port);
void port_tick(struct port *port);
void port_watch(struct port *port, bool for_output);
int port_open(struct port *port, tbr_rail *rail, const struct tbr_rail_options *options);
bool port_is_spent(const struct port *port);
void port_do_deferred(struct port *port);
void port_answer(struct port *port);
void port_serve(uint64_t token);

/* drive.c */
enum keeping { KEEP_NONE, KEEP_WATCHED, KEEP_ALL };
void drive_posted(tbr_queue *queue, tbr_connection *connection, bool gathers, bool speaks,
                  uint64_t now);
void drive(tbr_queue *queue, tbr_connection *const *connections, unsigned count, uint64_t spin_ns);
void drive_woken(tbr_queue *queue, struct port *port);
void drive_hand_back(tbr_queue *queue, enum keeping keeping);
void drive_end_bulk(tbr_queue *queue);
void drive_end_lease(tbr_connection *connection);

/* replies.c */
void replies_note_message(tbr_connection *connection);
void replies_note_post(tbr_connection *connection, uint64_t now);
/* Stops deferring acks. `was_late` if they have been kept waiting for long. */
void replies_stop_waiting(tbr_connection *connection, bool was_late);

/* latency.c. The first needs the connection's lock, and the second the timer's. */
void latency_note_small_read(tbr_connection *connection, uint64_t now);
void latency_let_go_if_idle(tbr_engine *engine, uint64_t now);

/* regions.c */
const struct region *regions_find(void *connection, uint64_t key);
void regions_guard(void *connection, const void *address, bool held);
void regions_free(void *exposed);

/* queue.c */
/* These two need the connection's lock. The first leaves it to its caller to wake the last queue.
 */
tbr_queue *queue_publish(struct list *reported);
void queue_publish_event(tbr_connection *connection);
void queue_wake_caller(tbr_queue *queue);
void queue_destroy(tbr_queue *queue);

/* threads.c */
bool threads_start(tbr_engine *engine);
/* Whether another thread is free for the next event, so that this one may stay where it is. */
bool threads_have_spare(tbr_engine *engine);
void threads_schedule_tick(tbr_engine *engine, uint64_t deadline);
void threads_postpone_tick(tbr_engine *engine);
void threads_stop(tbr_engine *engine);

#endif
