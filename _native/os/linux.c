#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "aiotbrdma.h"
#include "os.h"
#include "util/numbers.h"

uint64_t os_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

uint64_t os_random(void)
{
    uint64_t value;
    return getrandom(&value, sizeof value, 0) == sizeof value ? value : scramble(os_now());
}

unsigned os_core_count(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? 1 : (unsigned)CPU_COUNT(&cores);
}

bool os_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error)
        pthread_setname_np(*thread, "aiotbrdma");
    errno = error;
    return !error;
}

void os_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

void os_lock(pthread_mutex_t *mutex)
{
    for (int attempt = 0; attempt < 100; attempt++) {
        if (!pthread_mutex_trylock(mutex))
            return;
        os_relax();
    }
    pthread_mutex_lock(mutex);
}

/* ---- Descriptors. A child that kept a rail open would hide its parent's death. ---- */

static pthread_mutex_t owned_lock = PTHREAD_MUTEX_INITIALIZER;
static bool *owned;
static size_t owned_capacity;

static void lock_owned(void)
{
    pthread_mutex_lock(&owned_lock);
}

static void unlock_owned(void)
{
    pthread_mutex_unlock(&owned_lock);
}

static void close_owned_in_child(void)
{
    for (size_t fd = 0; fd < owned_capacity; fd++) {
        if (owned[fd])
            close((int)fd);
        owned[fd] = false;
    }
    unlock_owned();
}

__attribute__((constructor)) static void guard_against_fork(void)
{
    pthread_atfork(lock_owned, unlock_owned, close_owned_in_child);
}

static int own_and_unlock(int fd)
{
    if (fd >= 0 && (size_t)fd >= owned_capacity) {
        size_t capacity = 2 * (size_t)fd + 64;
        bool *grown = realloc(owned, capacity);
        if (grown) {
            memset(grown + owned_capacity, 0, capacity - owned_capacity);
            owned = grown;
            owned_capacity = capacity;
        } else {
            close(fd);
            errno = ENOMEM;
            fd = -1;
        }
    }
    if (fd >= 0)
        owned[fd] = true;
    unlock_owned();
    return fd;
}

int os_duplicate(int fd)
{
    lock_owned();
    return own_and_unlock(fcntl(fd, F_DUPFD_CLOEXEC, 3));
}

int os_poller_new(void)
{
    lock_owned();
    return own_and_unlock(epoll_create1(EPOLL_CLOEXEC));
}

int os_event_new(void)
{
    lock_owned();
    return own_and_unlock(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

int os_counter_new(void)
{
    lock_owned();
    return own_and_unlock(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE));
}

int os_timer_new(void)
{
    lock_owned();
    return own_and_unlock(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
}

void os_close(int fd)
{
    if (fd < 0)
        return;
    int error = errno;
    lock_owned();
    owned[fd] = false;
    close(fd);
    unlock_owned();
    errno = error;
}

/* ---- Waiting ---- */

static bool control(int poller, int operation, int fd, uint64_t token, unsigned interests)
{
    struct epoll_event event = {
        .events = EPOLLONESHOT | (interests & OS_READABLE ? EPOLLIN : 0u) |
                  (interests & OS_WRITABLE ? EPOLLOUT : 0u),
        .data.u64 = token,
    };
    return !epoll_ctl(poller, operation, fd, &event);
}

bool os_watch(int poller, int fd, uint64_t token)
{
    return control(poller, EPOLL_CTL_ADD, fd, token, OS_NOTHING);
}

void os_arm(int poller, int fd, uint64_t token, unsigned interests)
{
    control(poller, EPOLL_CTL_MOD, fd, token, interests);
}

void os_unwatch(int poller, int fd)
{
    control(poller, EPOLL_CTL_DEL, fd, 0, OS_NOTHING);
}

/* One event at a time, so that the next one wakes another thread. */
uint64_t os_wait(int poller)
{
    struct epoll_event event;
    while (epoll_wait(poller, &event, 1, -1) != 1) {
    }
    return event.data.u64;
}

bool os_watch_input(int poller, int fd, uint64_t token)
{
    return !epoll_ctl(poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.u64 = token}});
}

unsigned os_wait_for_input(int poller, uint64_t tokens[OS_MOST_EVENTS], int patience_ms)
{
    struct epoll_event events[OS_MOST_EVENTS];
    int count = epoll_wait(poller, events, OS_MOST_EVENTS, patience_ms);
    for (int at = 0; at < count; at++)
        tokens[at] = events[at].data.u64;
    return count < 0 ? 0 : (unsigned)count;
}

void os_event_signal(int fd)
{
    eventfd_write(fd, 1);
}

/* The descriptor is the program's, which may have left it blocking. */
void os_counter_lower(int fd)
{
    preadv2(fd, &(struct iovec){&(uint64_t){0}, sizeof(uint64_t)}, 1, -1, RWF_NOWAIT);
}

void os_event_clear(int fd)
{
    eventfd_t count;
    eventfd_read(fd, &count);
}

void os_timer_set(int fd, uint64_t deadline)
{
    struct itimerspec setting = {0};
    if (deadline != NEVER)
        setting.it_value =
            (struct timespec){(time_t)(deadline / SECOND), (long)(deadline % SECOND)};
    timerfd_settime(fd, TFD_TIMER_ABSTIME, &setting, NULL);
}

/* ---- Other processes ---- */

static void replace_success(int status, void *pid)
{
    if (!status && (intptr_t)pid == getpid()) {
        fflush(NULL);
        _exit(1);
    }
}

void tbr_fail_at_exit(void)
{
    on_exit(replace_success, (void *)(intptr_t)getpid());
}

int tbr_process_fd(int pid)
{
    return (int)syscall(SYS_pidfd_open, pid, 0);
}

int tbr_memory_file(const char *name, uint64_t nbytes)
{
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0 || (!ftruncate(fd, (off_t)nbytes) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)))
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

void *os_memory_new(size_t nbytes, int *fd, uint64_t *inode)
{
    /* The kernel would promise a file of any size, and end the process at some later store. */
    struct rlimit largest_file;
    if (nbytes / (size_t)getpagesize() >= (size_t)sysconf(_SC_PHYS_PAGES) ||
        getrlimit(RLIMIT_FSIZE, &largest_file) || nbytes > largest_file.rlim_cur ||
        (*fd = tbr_memory_file("aiotbrdma array", nbytes)) < 0)
        return NULL;
    struct stat status;
    void *memory = MAP_FAILED;
    if (!fstat(*fd, &status))
        memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (memory == MAP_FAILED) {
        close(*fd);
        return NULL;
    }
    madvise(memory, nbytes, MADV_HUGEPAGE);
    *inode = status.st_ino;
    return memory;
}

static const char *descriptor_path(char path[static 64], int pid, int fd)
{
    snprintf(path, 64, "/proc/%d/fd/%d", pid, fd);
    return path;
}

bool os_peer_has_memory(int pid, int fd, uint64_t inode)
{
    struct stat status;
    return !stat(descriptor_path((char[64]){0}, pid, fd), &status) && S_ISREG(status.st_mode) &&
           status.st_ino == inode;
}

/* A mapping of a file that shrinks would crash us. Returns 0 for such a file. */
static size_t sealed_size(int fd)
{
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    return seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) ? 0 : (size_t)status.st_size;
}

static void *map_shared(int fd, size_t nbytes, int protection)
{
    void *memory = mmap(NULL, nbytes, protection, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, nbytes, MADV_DONTFORK);
    return memory;
}

void *os_map_peer_memory(int pid, int fd, uint64_t inode, uint64_t *nbytes)
{
    /* Opening a device could have effects, so it is looked at first. */
    if (!os_peer_has_memory(pid, fd, inode))
        return NULL;
    int ours = open(descriptor_path((char[64]){0}, pid, fd), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (ours < 0)
        return NULL;
    struct stat status;
    bool is_same = !fstat(ours, &status) && status.st_ino == inode;
    void *memory = is_same ? map_shared(ours, *nbytes = sealed_size(ours), PROT_READ) : NULL;
    close(ours);
    return memory;
}

void *os_map_sealed(int fd, size_t nbytes)
{
    bool fits = sealed_size(fd) == nbytes;
    errno = EPROTO;
    return fits ? map_shared(fd, nbytes, PROT_READ | PROT_WRITE) : NULL;
}

ssize_t os_read_process(int pid, const struct iovec *local, size_t runs, const struct iovec *remote)
{
    long count = syscall(SYS_process_vm_readv, pid, local, runs, remote, 1L, 0L);
    return count < 0 ? -errno : count;
}

int os_thread_id(void)
{
    static _Thread_local int id;
    return id ? id : (id = (int)syscall(SYS_gettid));
}

bool os_thread_may_be_copying(int pid, int thread_id)
{
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/task/%d/stat", pid, thread_id);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return !kill(pid, 0) || errno != ESRCH;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    const char *name_end = strrchr(text, ')');
    return name_end && name_end[1] && (name_end[2] == 'R' || name_end[2] == 'D');
}
