/* Preloaded into a program, gives it the socket buffers of a host where net.core.rmem_max and
 * wmem_max are 212992. The real settings are global, so a measurement must not touch them. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int setsockopt(int socket, int level, int name, const void *value, socklen_t length) {
    static const int limit = 212992;
    if (level == SOL_SOCKET && (name == SO_RCVBUFFORCE || name == SO_SNDBUFFORCE)) {
        errno = EPERM;
        return -1;
    }
    if (level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF) && *(const int *)value > limit) {
        value = &limit;
    }
    return (int)syscall(SYS_setsockopt, socket, level, name, value, length);
}
