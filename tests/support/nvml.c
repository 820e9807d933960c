/* Stands in for libnvidia-ml.so.1. It reads its GPUs from the file that STAND_IN_GPUS names, at each nvmlInit:
 * the driver's version, then a line for each GPU with the fields of struct gpu. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7, NOT_LOADED = 9, LOST = 15 };
typedef unsigned long long bytes;
struct gpu { char uuid[64], name[64]; long total, used, pid, lost, mode, mig, ecc, major, island; };
struct memory_v1 { bytes total, free, used; };
struct memory_v2 { unsigned version; bytes total, reserved, free, used; };
struct process { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; };

static const bytes MIB = 1 << 20, RESERVED = 500ULL << 20;
static struct gpu gpus[16];
static unsigned count;
static char driver[32];

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("STAND_IN_GPUS"), "r");
    if (!file || fscanf(file, "%31s", driver) != 1) return NOT_LOADED;
    struct gpu *g = gpus;
    while (fscanf(file, "%63s %63s %ld %ld %ld %ld %ld %ld %ld %ld %ld", g->uuid, g->name, &g->total, &g->used,
                  &g->pid, &g->lost, &g->mode, &g->mig, &g->ecc, &g->major, &g->island) == 11) g++;
    count = g - gpus;
    return fclose(file);
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "%s", driver); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **out) {
    *out = &gpus[index];
    return gpus[index].lost == 1 ? LOST : gpus[index].lost == 2 ? NO_PERMISSION : OK;
}
int nvmlDeviceGetUUID(struct gpu *g, char *out, unsigned size) { snprintf(out, size, "%s", g->uuid); return OK; }
int nvmlDeviceGetName(struct gpu *g, char *out, unsigned size) { snprintf(out, size, "%s", g->name); return OK; }
int nvmlDeviceGetMemoryInfo(struct gpu *g, struct memory_v1 *out) {
    *out = (struct memory_v1){g->total * MIB, (g->total - g->used) * MIB - RESERVED, g->used * MIB + RESERVED};
    return OK;
}
int nvmlDeviceGetMemoryInfo_v2(struct gpu *g, struct memory_v2 *out) {
    *out = (struct memory_v2){out->version, g->total * MIB, RESERVED, (g->total - g->used) * MIB - RESERVED, g->used * MIB};
    return g->total ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetComputeRunningProcesses_v3(struct gpu *g, unsigned *room, struct process *out) {
    int fits = *room > 0;
    *room = g->pid ? 1 : 0;
    if (g->pid && !fits) return INSUFFICIENT_SIZE;
    if (g->pid) *out = (struct process){g->pid, (bytes)-1, 0, 0};
    return OK;
}
int nvmlDeviceGetComputeMode(struct gpu *g, int *out) { *out = g->mode; return OK; }
int nvmlDeviceGetMigMode(struct gpu *g, unsigned *now, unsigned *next) { *now = *next = g->mig; return OK; }
int nvmlDeviceGetTotalEccErrors(struct gpu *g, int type, int counter, bytes *out) { *out = g->ecc; return OK; }
int nvmlDeviceGetCudaComputeCapability(struct gpu *g, int *major, int *minor) { *major = g->major; *minor = 0; return OK; }
int nvmlDeviceGetP2PStatus(struct gpu *a, struct gpu *b, int capability, int *out) {
    *out = a->island == b->island ? 0 : 5;
    return OK;
}
int nvmlDeviceGetTopologyCommonAncestor(struct gpu *a, struct gpu *b, int *out) { *out = 50; return OK; }
int nvmlDeviceGetTotalEnergyConsumption(struct gpu *g, bytes *out) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *out = (now.tv_sec * 1000ULL + now.tv_nsec / 1000000) * 100; /* 100 W */
    return OK;
}
