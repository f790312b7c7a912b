/* Allocations and copies. Pages cost nothing until they are written, so a tensor may be huge. */
#include "pretend.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The numbers of cudaMemoryType. */
typedef enum { PAGEABLE, PINNED, ON_DEVICE } Place;

typedef struct Allocation {
    char *start;
    size_t size;
    Place place;
    int device;
    struct Allocation *older;
} Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Allocation *newest;

static Allocation find(const void *pointer) {
    const char *address = pointer;
    Allocation found = {.place = PAGEABLE};
    pthread_mutex_lock(&lock);
    for (Allocation *one = newest; one; one = one->older)
        if (address >= one->start && address < one->start + one->size) found = *one;
    pthread_mutex_unlock(&lock);
    return found;
}

bool is_device_memory(const void *address) { return find(address).place == ON_DEVICE; }

static int allocate(void **pointer, size_t size, Place place) {
    if (forked) return INITIALIZATION_ERROR;
    int device = use_current_device();
    *pointer = NULL;
    if (!size) return SUCCESS;
    if (place == ON_DEVICE && usage_of(device)->bytes + size > DEVICE_MEMORY) return OUT_OF_MEMORY;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    if (place == ON_DEVICE) usage_of(device)->bytes += size;
    Allocation *allocation = malloc(sizeof(Allocation));
    pthread_mutex_lock(&lock);
    *allocation = (Allocation){start, size, place, device, newest};
    newest = allocation;
    pthread_mutex_unlock(&lock);
    *pointer = start;
    return SUCCESS;
}

int cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, ON_DEVICE); }
int cudaHostAlloc(void **pointer, size_t size) { return allocate(pointer, size, PINNED); }
int cudaMallocHost(void **pointer, size_t size) { return allocate(pointer, size, PINNED); }

static Allocation *unlist(void *start) {
    pthread_mutex_lock(&lock);
    Allocation **link = &newest;
    while (*link && (*link)->start != start) link = &(*link)->older;
    Allocation *allocation = *link;
    if (allocation) *link = allocation->older;
    pthread_mutex_unlock(&lock);
    return allocation;
}

/* As on a GPU, freeing waits for the device, and freeing nothing is a way to get a context. */
int cudaFree(void *start) {
    if (forked) return INITIALIZATION_ERROR;
    use_current_device();
    if (!start) return SUCCESS;
    cudaDeviceSynchronize();
    Allocation *allocation = unlist(start);
    if (!allocation) return INVALID_VALUE;
    if (allocation->place == ON_DEVICE) usage_of(allocation->device)->bytes -= allocation->size;
    /* The addresses stay mapped, since another device's stream may still be copying from them. */
    madvise(start, allocation->size, MADV_DONTNEED);
    free(allocation);
    return SUCCESS;
}

int cudaFreeHost(void *start) { return cudaFree(start); }

int cudaMemGetInfo(size_t *available, size_t *total) {
    *total = DEVICE_MEMORY;
    *available = DEVICE_MEMORY - usage_of(use_current_device())->bytes;
    return SUCCESS;
}

typedef struct {
    Place place;
    int device;
    const void *on_device, *on_host;
} PointerAttributes;

int cudaPointerGetAttributes(PointerAttributes *attributes, const void *address) {
    Allocation allocation = find(address);
    *attributes = (PointerAttributes){allocation.place, allocation.device, address, address};
    return SUCCESS;
}

typedef struct {
    Step step;
    void *to;
    const void *from;
    size_t size;
    void *staging;
} Copy;

static bool attempt_copy(Step *step) {
    Copy *copy = (Copy *)step;
    memmove(copy->to, copy->staging ? copy->staging : copy->from, copy->size);
    free(copy->staging);
    return true;
}

/* Only pinned memory is copied behind the program's back. Other host memory is read at once, or waited for. */
int cudaMemcpyAsync(void *to, const void *from, size_t size, int direction, Stream *stream) {
    Copy copy = {{attempt_copy}, to, from, size};
    if (find(from).place == PAGEABLE) copy.staging = memcpy(malloc(size), from, size);
    enqueue(stream, &copy.step, sizeof copy);
    return find(to).place == PAGEABLE ? cudaStreamSynchronize(stream) : SUCCESS;
}

int cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size, Stream *stream) {
    return cudaMemcpyAsync(to, from, size, 0, stream);
}

int cudaMemcpy(void *to, const void *from, size_t size, int direction) {
    cudaMemcpyAsync(to, from, size, direction, NULL);
    return cudaStreamSynchronize(NULL);
}

typedef struct {
    Step step;
    void *to;
    int byte;
    size_t size;
} Set;

static bool attempt_set(Step *step) {
    Set *set = (Set *)step;
    if (set->size <= LARGEST_MOVED) memset(set->to, set->byte, set->size);
    return true;
}

int cudaMemsetAsync(void *to, int byte, size_t size, Stream *stream) {
    Set set = {{attempt_set}, to, byte, size};
    enqueue(stream, &set.step, sizeof set);
    return SUCCESS;
}

int cudaMemset(void *to, int byte, size_t size) { return cudaMemsetAsync(to, byte, size, NULL); }
