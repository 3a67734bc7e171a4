/* An LD_PRELOAD library. Call number FAULT_AT among the calls that modify a file either kills the
 * process (FAULT=kill) or fails with ENOSPC (FAULT=full). */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int inject_fault(void) {
  static int call_count;
  if (__atomic_add_fetch(&call_count, 1, __ATOMIC_SEQ_CST) != atoi(getenv("FAULT_AT"))) return 0;
  fputs("fault injected\n", stderr);
  if (strcmp(getenv("FAULT"), "kill") == 0) raise(SIGKILL);
  errno = ENOSPC;
  return 1;
}

static int is_file(int descriptor) {
  struct stat status;
  return descriptor > 2 && fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
}

#define WRAP(result, name, is_counted, parameters, arguments)        \
  result name parameters {                                       \
    if ((is_counted) && inject_fault()) return -1;                        \
    return ((result(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
  }

WRAP(ssize_t, write, is_file(to), (int to, const void *data, size_t len), (to, data, len))
WRAP(ssize_t, pwrite64, 1, (int to, const void *data, size_t len, off64_t offset), (to, data, len, offset))
WRAP(ssize_t, copy_file_range, 1,
     (int from, off64_t *from_offset, int to, off64_t *to_offset, size_t len, unsigned flags),
     (from, from_offset, to, to_offset, len, flags))
WRAP(int, fsync, 1, (int file), (file))
WRAP(int, rename, 1, (const char *from, const char *to), (from, to))
WRAP(int, unlink, 1, (const char *path), (path))
WRAP(int, linkat, 1, (int from_directory, const char *from, int to_directory, const char *to, int flags),
     (from_directory, from, to_directory, to, flags))
WRAP(int, flock, 1, (int file, int operation), (file, operation))
