/* Fixed answers: enough of a description of a GPU for torch to size its launches and go on. */
#include "pretend.h"

/* The start of cudaDeviceProp. CUDA 13 dropped some members from the middle. */
typedef struct {
    char name[256], identifiers[32];
    size_t memory, shared_memory_per_block;
    int registers_per_block, warp_size;
    size_t pitch;
    int threads_per_block, block_limits[3], grid_limits[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
#if CUDA_VERSION < 13000
    int overlap, multiprocessors, unused[58];
#else
    int multiprocessors, unused[54];
#endif
    int threads_per_multiprocessor;
} Properties;

int cudaGetDeviceProperties(Properties *properties, int device) {
    *properties = (Properties){
        .name = "Pretend GPU",
        .memory = DEVICE_MEMORY,
        .shared_memory_per_block = 48 << 10,
        .registers_per_block = 1 << 16,
        .warp_size = 32,
        .threads_per_block = 1024,
        .block_limits = {1024, 1024, 64},
        .grid_limits = {0x7fffffff, 0xffff, 0xffff},
        .major = 9,
        .multiprocessors = 132,
        .threads_per_multiprocessor = 2048,
    };
    return SUCCESS;
}

int cudaGetDeviceProperties_v2(Properties *properties, int device) {
    return cudaGetDeviceProperties(properties, device);
}

static int answer(int *out, int value) {
    *out = value;
    return SUCCESS;
}

int cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_VERSION); }
int ncclGetVersion(int *version) { return answer(version, NCCL_VERSION); }

/* No optional feature is there, no peer is within reach, and no graph is ever being captured. */
int cudaDeviceGetAttribute(int *value, int attribute, int device) { return answer(value, 0); }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return answer(value, 0); }
int cudaDeviceCanAccessPeer(int *can, int device, int peer) { return answer(can, 0); }
int cudaStreamIsCapturing(Stream *stream, int *status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo(Stream *stream, int *status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo_v2(Stream *stream, int *status) { return answer(status, 0); }

int cudaStreamGetPriority(Stream *stream, int *priority) { return answer(priority, 0); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return answer(blocks, 1); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return answer(blocks, 1); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

/* torch gives up on a linear layer if it is offered no algorithm. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
    return answer(found, 1);
}

const char *cudaGetErrorString(int error) {
    switch (error) {
    case SUCCESS: return "no error";
    case OUT_OF_MEMORY: return "out of memory";
    case INITIALIZATION_ERROR: return "initialization error";
    case INVALID_DEVICE: return "invalid device ordinal";
    case NOT_READY: return "device not ready";
    default: return "invalid argument";
    }
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
