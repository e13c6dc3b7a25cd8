/* What the engine needs from the operating system beyond POSIX. */
#ifndef TBR_OS_H
#define TBR_OS_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

uint64_t os_now(void);
uint64_t os_random(void);
/* Of those that this thread may run on. */
unsigned os_core_count(void);
/* The thread takes no signals. */
bool os_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);
/* Spins for a moment before it sleeps, since our locks are held briefly. */
void os_lock(pthread_mutex_t *mutex);
/* Tells the CPU that this thread spins. */
void os_relax(void);

/* Descriptors made here are closed in a forked child, and must be closed by os_close. All return
 * -1 and set errno on failure. */
int os_duplicate(int fd);
int os_poller_new(void);
int os_event_new(void);
/* An event whose every signal is read by itself. */
int os_counter_new(void);
int os_timer_new(void);
void os_close(int fd);

/* A watch fires once, and must then be armed again. */
enum os_interest { OS_NOTHING = 0, OS_READABLE = 1, OS_WRITABLE = 2 };
bool os_watch(int poller, int fd, uint64_t token);
void os_arm(int poller, int fd, uint64_t token, unsigned interests);
void os_unwatch(int poller, int fd);
uint64_t os_wait(int poller);
/* This watch fires for as long as there is input. */
bool os_watch_input(int poller, int fd, uint64_t token);
enum { OS_MOST_EVENTS = 16 };
/* Returns how many tokens, which is 0 after the time or a signal. */
unsigned os_wait_for_input(int poller, uint64_t tokens[OS_MOST_EVENTS], int patience_ms);

void os_event_signal(int fd);
void os_event_clear(int fd);
/* Takes one signal back, if there is one. It never waits. */
void os_counter_lower(int fd);
/* Also clears it. UINT64_MAX stops it. */
void os_timer_set(int fd, uint64_t deadline);

/* Whether all of the range is ordinary memory that allows this. Its pages are made present. */
bool os_memory_is_usable(void *memory, size_t nbytes, bool for_writing);
/* Whether it lies in a mapping such as a GPU's, which may bypass the CPU's caches. */
bool os_memory_is_drivers(const void *memory);
/* Memory that is also a file, which cannot shrink. Its descriptor is a plain one. NULL on failure.
 */
void *os_memory_new(size_t nbytes, int *fd, uint64_t *inode);
/* These two find such a file among another process's descriptors. The mapping is read-only. */
bool os_peer_has_memory(int pid, int fd, uint64_t inode);
void *os_map_peer_memory(int pid, int fd, uint64_t inode, uint64_t *nbytes);
/* Maps memory that another process shares, if it has this size and cannot shrink. */
void *os_map_sealed(int fd, size_t nbytes);
/* The kernel reads `remote` when the call begins. Returns the count, or a negative errno. */
ssize_t os_read_process(int pid, const struct iovec *local, size_t runs,
                        const struct iovec *remote);
int os_thread_id(void);
/* False only if the thread is known to be neither running nor blocked within a system call. */
bool os_thread_may_be_copying(int pid, int thread_id);

#endif
