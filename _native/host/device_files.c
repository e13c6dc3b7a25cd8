/* Preloaded by `aiotbrdma run`, so that programs find the device's files though no kernel made
 * them. Those paths alone lead to a tree that the launcher has written. Any other passes as it is.
 *
 * The headers that declare these functions are left out on purpose: they rename and inline them. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/types.h>

#define EXPORTED __attribute__((visibility("default")))
#define DEVICE "aiotbrdma0"

char *getenv(const char *name);
int close(int fd);

enum { WORKING_DIRECTORY = -100, NO_FOLLOWING = 0x100, MOST_ROOT = 512, MOST_OURS = 512 };

static char root[MOST_ROOT];

/* The program may change its environment later. */
__attribute__((constructor)) static void find_root(void)
{
    const char *given = getenv("AIOTBRDMA_DEVICE_FILES");
    if (given && !*root && strlen(given) < sizeof root)
        strcpy(root, given);
}

/* What follows these names at the start of a path, less its slashes. NULL if it starts otherwise.
 */
static const char *after(const char *path, const char *names)
{
    for (; *names; names++) {
        if (*path++ != *names)
            return NULL;
        path += *names == '/' ? strspn(path, "/") : 0;
    }
    return !*path || *path == '/' ? path + strspn(path, "/") : NULL;
}

static bool is_ours(const char *path)
{
    const char *rest;
    if ((rest = after(path, "/dev/infiniband")))
        return !*rest || !strcmp(rest, DEVICE) || !strcmp(rest, "rdma_cm");
    if ((rest = after(path, "/sys/class/infiniband")))
        return !*rest || after(rest, DEVICE);
    if ((rest = after(path, "/sys/class/infiniband_verbs")))
        return !*rest || after(rest, DEVICE) || !strcmp(rest, "abi_version");
    return false;
}

static const char *redirect(const char *path, char *space)
{
    if (!path || !is_ours(path) || strlen(path) >= MOST_OURS)
        return path;
    /* Another library's constructor may run before ours. */
    find_root();
    /* A node is a character device even for a caller that follows no link. */
    const char *node = after(path, "/dev/infiniband");
    return !*root ? path : node && *node ? "/dev/null" : strcat(strcpy(space, root), path);
}

/* The next definition is looked up early, since a signal's handler must not be the first to ask. */
#define NEXT(type, name, parameters) \
    static type(*next_##name) parameters; \
    __attribute__((constructor)) static void find_##name(void) \
    { \
        int error = errno; \
        *(void **)&next_##name = dlsym(RTLD_NEXT, #name); \
        errno = error; \
    }

#define WRAP_OR(type, name, parameters, arguments, otherwise) \
    NEXT(type, name, parameters) \
    EXPORTED type name parameters; \
    type name parameters \
    { \
        char space[MOST_ROOT + MOST_OURS]; \
        if (!next_##name) \
            find_##name(); \
        path = redirect(path, space); \
        return next_##name ? next_##name arguments : otherwise; \
    }

#define WRAP(type, name, parameters, arguments) \
    WRAP_OR(type, name, parameters, arguments, (errno = ENOSYS, (type) - 1))
#define WRAP_POINTER(name, parameters, arguments) \
    WRAP_OR(void *, name, parameters, arguments, (errno = ENOSYS, NULL))
#define WRAP_BOTH(type, name, parameters, arguments) \
    WRAP(type, name, parameters, arguments) WRAP(type, name##64, parameters, arguments)

/* clang-format off */
WRAP_BOTH(int, open, (const char *path, int flags, mode_t mode), (path, flags, mode))
WRAP_BOTH(int, openat, (int at, const char *path, int flags, mode_t mode), (at, path, flags, mode))
WRAP(int, __open_2, (const char *path, int flags), (path, flags))
WRAP(int, __open64_2, (const char *path, int flags), (path, flags))
WRAP(int, __openat_2, (int at, const char *path, int flags), (at, path, flags))
WRAP(int, __openat64_2, (int at, const char *path, int flags), (at, path, flags))
WRAP_POINTER(fopen, (const char *path, const char *mode), (path, mode))
WRAP_POINTER(fopen64, (const char *path, const char *mode), (path, mode))
WRAP_POINTER(opendir, (const char *path), (path))
WRAP_BOTH(int, scandir, (const char *path, void *list, void *pick, void *order), (path, list, pick, order))
WRAP_BOTH(int, stat, (const char *path, void *status), (path, status))
WRAP_BOTH(int, lstat, (const char *path, void *status), (path, status))
WRAP_BOTH(int, fstatat, (int at, const char *path, void *status, int flags), (at, path, status, flags))
WRAP(int, statx, (int at, const char *path, int flags, unsigned mask, void *status), (at, path, flags, mask, status))
WRAP(int, access, (const char *path, int mode), (path, mode))
WRAP(int, eaccess, (const char *path, int mode), (path, mode))
WRAP(int, euidaccess, (const char *path, int mode), (path, mode))
WRAP(int, faccessat, (int at, const char *path, int mode, int flags), (at, path, mode, flags))
WRAP_POINTER(__realpath_chk, (const char *path, char *resolved, size_t room), (path, resolved, room))
WRAP_POINTER(canonicalize_file_name, (const char *path), (path))
WRAP(ssize_t, readlink, (const char *path, char *text, size_t room), (path, text, room))
WRAP(ssize_t, readlinkat, (int at, const char *path, char *text, size_t room), (at, path, text, room))
WRAP(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t room), (path, name, value, room))
WRAP(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t room), (path, name, value, room))

/* Programs that were built for glibc before 2.33 call these, which later ones hide from dlsym. */
#define WRAP_OLD(name, flags) \
    WRAP_OR(int, name, (int version, const char *path, void *status), (version, path, status), \
            fstatat(WORKING_DIRECTORY, path, status, flags))
#define WRAP_OLD_AT(name) \
    WRAP_OR(int, name, (int version, int at, const char *path, void *status, int flags), \
            (version, at, path, status, flags), fstatat(at, path, status, flags))
WRAP_OLD(__xstat, 0)
WRAP_OLD(__xstat64, 0)
WRAP_OLD(__lxstat, NO_FOLLOWING)
WRAP_OLD(__lxstat64, NO_FOLLOWING)
WRAP_OLD_AT(__fxstatat)
WRAP_OLD_AT(__fxstatat64)

/* clang-format on */

/* Before glibc 2.36, dlsym finds the oldest realpath, which must be given a buffer. */
NEXT(void *, realpath, (const char *path, char *resolved))
EXPORTED void *realpath(const char *path, char *resolved);
void *realpath(const char *path, char *resolved)
{
    char space[MOST_ROOT + MOST_OURS];
    if (!next_realpath)
        find_realpath();
    return resolved ? next_realpath(redirect(path, space), resolved) : canonicalize_file_name(path);
}

/* The helper stays for every process that has this mapping, even if it overwrites its environment.
 */
__attribute__((constructor)) static void leave_mark(void)
{
    int error = errno, fd = open("/sys/class/infiniband_verbs/" DEVICE "/ibdev", 0, 0);
    if (fd >= 0) {
        mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
        close(fd);
    }
    errno = error;
}

/* clang-format off */
/* A lookup that failed above must not show in the program's first dlerror. */
__attribute__((constructor)) static void forget_failures(void) { dlerror(); }
/* clang-format on */
