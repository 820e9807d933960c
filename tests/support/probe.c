/* Stands in for python in a minimal image, and reports what a container really gives it. */
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

extern char **environ;

static void try_file(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    printf("%s %s=%s\n", mode, path, file ? "yes" : "no");
}

int main(int count, char **arguments) {
    if (count > 1 && !strcmp(arguments[1], "-c")) return 0; /* a runtime's trial of the image */
    char line[256];
    struct statvfs shm, tmp;
    statvfs("/tmp", &tmp);
    statvfs("/dev/shm", &shm);
    printf("tmp_mib=%lu\n", tmp.f_blocks * tmp.f_bsize >> 20);
    printf("uid=%d\npid=%d\nshm_mib=%lu\n", getuid(), getpid(), shm.f_blocks * shm.f_bsize >> 20);
    for (char **variable = environ; *variable; variable++) printf("env %s\n", *variable);
    for (struct if_nameindex *each = if_nameindex(); each->if_name; each++) printf("net %s=yes\n", each->if_name);
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "CapBnd:", 7)) printf("capabilities=%s", line + 8);
        else if (!strncmp(line, "CapPrm:", 7)) printf("permitted=%s", line + 8);
    try_file("/scorewright/inputs/model/weights", "r");
    try_file("/scorewright/inputs/model/weights", "a");
    try_file("/scorewright/run/staged/new", "a");
    try_file("/scorewright/run/output", "a");
    try_file("/new", "a");
    try_file("/opt/scorewright/Dockerfile", "r");
    try_file("/opt/scorewright/Dockerfile", "a");
    try_file("/leak", "r");
    fflush(stdout);
    while (!access("/scorewright/run/hold", F_OK)) usleep(20000);
    return 7;
}
