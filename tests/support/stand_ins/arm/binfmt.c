/* Preloaded into an x86 shell, it starts ARM programs under qemu, as binfmt_misc would. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int execve(const char* path, char* const arguments[], char* const environment[]) {
  syscall(SYS_execve, path, arguments, environment);
  if (errno != ENOEXEC) return -1;
  const char* command[256] = {QEMU, "-L", SYSROOT, "-U", "LD_PRELOAD", path};
  for (int i = 1; arguments[i] && i < 250; ++i) command[5 + i] = arguments[i];
  return syscall(SYS_execve, QEMU, command, environment);
}
