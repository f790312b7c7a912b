/* What the parts of the pretend GPU share. "Device" memory is ordinary memory of the process. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>

/* The runtime's own numbers. */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INITIALIZATION_ERROR = 3,
    INVALID_DEVICE = 101,
    NOT_READY = 600,
};

enum { MAX_DEVICES = 16 };

/* Messages and fills above this size take their turn as others do, but no data is written. */
enum { LARGEST_MOVED = 256 << 10 };

#define DEVICE_MEMORY (80ul << 30)

/* devices.c */

/* What NVML would know of a context. It lies in a file, for __init__.py to read. */
typedef struct {
    _Atomic long bytes;
    _Atomic long unfinished_steps;
} Usage;

extern bool forked; /* CUDA does not work in the child of a process that had started it. */

int use_current_device(void); /* Gives the thread's device a context if it has none, and returns it. */
Usage *usage_of(int device);
void *map_shared_file(const char *name, size_t size);
void remove_shared_file(const char *name);

/* memory.c */

bool is_device_memory(const void *address);

/* streams.c */

typedef struct Stream Stream;
typedef struct Step Step;

/* One piece of a stream's work. Each kind is a struct that starts with this one. */
struct Step {
    bool (*attempt)(Step *); /* Does what can be done without waiting, and says whether that was all. */
    long batch;              /* Neighbours with the same number, other than 0, run side by side. */
    bool done;
    Step *next;
};

void enqueue(Stream *stream, const Step *step, size_t size); /* Takes a copy. */
bool advance_streams(void);                                  /* Says whether any step ended. */
void spin(void);                                             /* One turn of a busy wait. */
int cudaStreamSynchronize(Stream *stream);
int cudaDeviceSynchronize(void);
