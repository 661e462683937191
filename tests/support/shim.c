// Preloaded into a server by shim.rs. It stands between the server and the files under
// $SHIM_DATA, and takes its orders from the folder $SHIM_HOME:
//
//   stall     while this exists, a sync waits
//   fail      while this exists, a sync fails with EIO
//   unreadable  a link to a file whose reads fail with EIO
//   clock     a link whose target is the number of seconds to add to the wall clock
//   crash     a link whose target is N: the process is killed at its Nth change to the disk
//   synced/   each sync leaves here, under the inode's number, what it made
//             durable: a file's bytes, or a folder's entries as lines of "d|f INODE NAME"
//   pinned/   a link to each file seen, so that no inode's number is used twice

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char *data;
static int home = -1;
static long crash_at;
static atomic_long changes;

static long number(const char *link) {
    char text[32] = {0};
    return readlinkat(home, link, text, sizeof text - 1) > 0 ? atol(text) : 0;
}

static int ordered(const char *name) { return faccessat(home, name, F_OK, 0) == 0; }

__attribute__((constructor)) static void start(void) {
    data = getenv("SHIM_DATA");
    home = open(getenv("SHIM_HOME"), O_RDONLY | O_DIRECTORY);
    crash_at = number("crash");
}

static int watched(const char *path) { return data && strncmp(path, data, strlen(data)) == 0; }

// Fills `link` with a path that opens the same file as `fd`.
static int watched_fd(int fd, char link[static 32]) {
    char path[PATH_MAX] = {0};
    snprintf(link, 32, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && watched(path);
}

static int is_last_change(void) { return atomic_fetch_add(&changes, 1) + 1 == crash_at; }

static int is_last_change_to(int fd) {
    char link[32];
    return crash_at && watched_fd(fd, link) && is_last_change();
}

static void crash(void) {
    kill(getpid(), SIGKILL);
    for (;;) pause();
}

static void pin(int folder, const char *path, ino_t inode) {
    char name[64];
    snprintf(name, sizeof name, "pinned/%lu", inode);
    linkat(folder, path, home, name, AT_SYMLINK_FOLLOW);
}

static void list_entries(int folder, int out) {
    DIR *entries = fdopendir(dup(folder));
    for (struct dirent *entry; (entry = readdir(entries));) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        pin(folder, entry->d_name, entry->d_ino);
        dprintf(out, "%c %lu %s\n", entry->d_type == DT_DIR ? 'd' : 'f', entry->d_ino, entry->d_name);
    }
    closedir(entries);
}

static void remember(const char *link) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&one_at_a_time);
    int in = open(link, O_RDONLY);
    int out = openat(home, "partial", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    struct stat about;
    if (in < 0 || out < 0 || fstat(in, &about)) abort();
    if (S_ISDIR(about.st_mode)) {
        list_entries(in, out);
    } else {
        pin(AT_FDCWD, link, about.st_ino);
        while (sendfile(out, in, NULL, 1 << 30) > 0) {}
    }
    close(in);
    close(out);
    char name[64];
    snprintf(name, sizeof name, "synced/%lu", about.st_ino);
    if (renameat(home, "partial", home, name)) abort();
    pthread_mutex_unlock(&one_at_a_time);
}

// No real sync is needed: the machine stays up, and `synced/` decides what a power cut spares.
int fsync(int fd) {
    char link[32];
    if (!watched_fd(fd, link)) return REAL(fsync)(fd);
    if (is_last_change()) crash();
    while (ordered("stall")) usleep(5000);
    if (ordered("fail")) {
        errno = EIO;
        return -1;
    }
    remember(link);
    return 0;
}

int fdatasync(int fd) { return fsync(fd); }

// A write that is the last change is torn in half.
ssize_t write(int fd, const void *bytes, size_t length) {
    int last = is_last_change_to(fd);
    ssize_t written = REAL(write)(fd, bytes, last ? length / 2 : length);
    if (last) crash();
    return written;
}

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset) {
    int last = is_last_change_to(fd);
    // A kill stops a write only between pages, so a small one in place is whole or absent.
    size_t torn = length > 512 ? length / 2 : 0;
    ssize_t written = REAL(pwrite64)(fd, bytes, last ? torn : length, offset);
    if (last) crash();
    return written;
}

// So that every read comes to pread64, the files can be neither mapped nor read without waiting,
// as on some real file systems.
void *mmap64(void *at, size_t length, int protection, int flags, int fd, off64_t offset) {
    if (fd >= 0 && flags & MAP_SHARED) {
        errno = ENODEV;
        return MAP_FAILED;
    }
    return REAL(mmap64)(at, length, protection, flags, fd, offset);
}

__attribute__((constructor)) static void refuse_preadv2(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_preadv2, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
        abort();
    }
}

ssize_t pread64(int fd, void *bytes, size_t length, off64_t offset) {
    struct stat bad, about;
    if (!fstatat(home, "unreadable", &bad, 0) && !fstat(fd, &about) && bad.st_ino == about.st_ino) {
        errno = EIO;
        return -1;
    }
    return REAL(pread64)(fd, bytes, length, offset);
}

int ftruncate64(int fd, off64_t length) {
    if (is_last_change_to(fd)) crash();
    return REAL(ftruncate64)(fd, length);
}

int rename(const char *from, const char *to) {
    if (watched(to) && is_last_change()) crash();
    return REAL(rename)(from, to);
}

int unlink(const char *path) {
    if (watched(path) && is_last_change()) crash();
    return REAL(unlink)(path);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = REAL(clock_gettime)(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += number("clock");
    return result;
}

int gettimeofday(struct timeval *time, void *zone) {
    int result = REAL(gettimeofday)(time, zone);
    time->tv_sec += number("clock");
    return result;
}
