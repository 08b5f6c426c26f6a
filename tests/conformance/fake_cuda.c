// A stand-in for libcuda with two GPUs in ordinary memory. Every call is done when it returns, and no
// kernel loads. Macros choose its faults:
//
//   INIT=code       what cuInit returns
//   VERSION=number  the CUDA version that it claims
//   POOLS=0         its GPUs have no memory pools
//   MAJOR=number    their compute capability
//   PEERS=0         peer copies succeed and write nothing
//   UPLOAD=code     what a copy to the device returns

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifndef INIT
#define INIT 0
#endif
#ifndef VERSION
#define VERSION 12080
#endif
#ifndef POOLS
#define POOLS 1
#endif
#ifndef MAJOR
#define MAJOR 9
#endif
#ifndef PEERS
#define PEERS 1
#endif
#ifndef UPLOAD
#define UPLOAD 0
#endif

enum { OUT_OF_MEMORY = 2, NO_BINARY_FOR_GPU = 209, NOT_SUPPORTED = 801 };
enum { CAPABILITY_MAJOR = 75, MEMORY_POOLS_SUPPORTED = 115 };

#define MEMORY ((size_t)1 << 30)
#define SUCCEEDS(name) int name(void) { return 0; }
#define GIVES_A_HANDLE(name) int name(void **handle) { *handle = (void *)16; return 0; }

SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2) SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cuMemPoolSetAttribute) SUCCEEDS(cuMemPoolGetAttribute) SUCCEEDS(cuMemPoolTrimTo)
SUCCEEDS(cuMemPoolDestroy)
GIVES_A_HANDLE(cuStreamCreateWithPriority) GIVES_A_HANDLE(cuEventCreate)

int cuInit(void) { return INIT; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "fake"); return 0; }
int cuDeviceGetPCIBusId(char *id) { strcpy(id, "0000:00:00.0"); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes) { *bytes = MEMORY; return 0; }
int cuDeviceCanAccessPeer(int *can) { *can = 1; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = MEMORY; return 0; }
int cuModuleLoadData(void) { return NO_BINARY_FOR_GPU; }

int cuGetErrorName(int code, const char **name) {
    *name = code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : "CUDA_ERROR_OTHER";
    return 0;
}

int cuDevicePrimaryCtxRetain(uintptr_t *context, int device) {
    *context = 16 * (device + 1);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute) {
    *value = attribute == CAPABILITY_MAJOR ? MAJOR : attribute == MEMORY_POOLS_SUPPORTED ? POOLS : 0;
    return 0;
}

int cuMemAlloc_v2(void **address, size_t len) { return posix_memalign(address, 512, len) ? OUT_OF_MEMORY : 0; }
int cuMemFree_v2(void *address) { free(address); return 0; }
int cuMemPoolCreate(void **pool) { *pool = (void *)16; return POOLS ? 0 : NOT_SUPPORTED; }
int cuMemAllocFromPoolAsync(void **address, size_t len) { return POOLS ? cuMemAlloc_v2(address, len) : NOT_SUPPORTED; }
int cuMemFreeAsync(void *address) { return POOLS ? cuMemFree_v2(address) : NOT_SUPPORTED; }

int cuMemsetD8Async(void *to, unsigned char byte, size_t len) { memset(to, byte, len); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t len) { memcpy(to, from, len); return UPLOAD; }
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t len) { memcpy(to, from, len); return 0; }

// As in NVIDIA's bug 6098762, opening a pool to a peer breaks the peer copies that follow.
static int peer_copies_write = PEERS;

int cuMemPoolSetAccess(void) { peer_copies_write = 0; return 0; }

int cuMemcpyPeerAsync(void *to, void *to_context, const void *from, void *from_context, size_t len) {
    if (peer_copies_write) memcpy(to, from, len);
    return 0;
}
