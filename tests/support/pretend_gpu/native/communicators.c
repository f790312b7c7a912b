/* Making, splitting and ending NCCL communicators. */
#include "nccl.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>

typedef struct {
    char name[128];
} UniqueId;

enum { NO_COLOR = -1 };

int ncclGetUniqueId(UniqueId *id) {
    unsigned long number;
    getrandom(&number, sizeof number, 0);
    *id = (UniqueId){0};
    snprintf(id->name, sizeof id->name, "nccl-%016lx", number);
    return SUCCESS;
}

/* Waits until all ranks have mapped the file, whose name is then no longer needed. */
static void meet(const char *name, _Atomic int *joined, int size) {
    if (++*joined == size) remove_shared_file(name);
    while (*joined < size) spin();
}

static int join(Communicator **out, const char *name, int size, int rank) {
    if (size > MAX_RANKS) return NCCL_INVALID_ARGUMENT;
    use_current_device();
    Communicator *communicator = malloc(sizeof(Communicator));
    *communicator = (Communicator){.board = map_shared_file(name, sizeof(Board)), .size = size, .rank = rank};
    snprintf(communicator->name, sizeof communicator->name, "%s", name);
    meet(name, &communicator->board->joined, size);
    *out = communicator;
    return SUCCESS;
}

int ncclCommInitRank(Communicator **out, int size, UniqueId id, int rank) { return join(out, id.name, size, rank); }

int ncclCommInitRankConfig(Communicator **out, int size, UniqueId id, int rank, void *config) {
    return join(out, id.name, size, rank);
}

typedef struct {
    _Atomic int joined;
    int colors[MAX_RANKS], keys[MAX_RANKS];
} Split;

/* Every rank of the parent calls this. Those of one color form a communicator, in the order of their keys. */
int ncclCommSplit(Communicator *parent, int color, int key, Communicator **out, void *config) {
    char name[sizeof parent->name + 32];
    int length = snprintf(name, sizeof name, "%s-%d", parent->name, parent->splits++);
    Split *split = map_shared_file(name, sizeof(Split));
    split->colors[parent->rank] = color;
    split->keys[parent->rank] = key;
    meet(name, &split->joined, parent->size);
    *out = NULL;
    if (color == NO_COLOR) return SUCCESS;

    int size = 0, rank = 0;
    for (int other = 0; other < parent->size; other++) {
        if (split->colors[other] != color) continue;
        size++;
        if (split->keys[other] < key || (split->keys[other] == key && other < parent->rank)) rank++;
    }
    snprintf(name + length, sizeof name - length, ".%d", color);
    return join(out, name, size, rank);
}

/* Ends this rank's open calls, so that its streams move again. Its peers are not told. */
int ncclCommAbort(Communicator *communicator) {
    if (communicator) communicator->aborted = true;
    advance_streams();
    return SUCCESS;
}

int ncclCommRevoke(Communicator *communicator) { return ncclCommAbort(communicator); }

static bool has_open_calls(Communicator *communicator) {
    for (int peer = 0; peer < communicator->size; peer++) {
        if (communicator->sends[peer].ended < communicator->sends[peer].made) return true;
        if (communicator->receives[peer].ended < communicator->receives[peer].made) return true;
    }
    return communicator->collectives.ended < communicator->collectives.made;
}

int ncclCommFinalize(Communicator *communicator) {
    while (communicator && !communicator->aborted && has_open_calls(communicator))
        if (!advance_streams()) spin();
    return SUCCESS;
}

/* Nothing is freed, since a step of an aborted communicator may still be queued. */
int ncclCommDestroy(Communicator *communicator) { return ncclCommFinalize(communicator); }

int ncclCommCount(Communicator *communicator, int *size) {
    *size = communicator->size;
    return SUCCESS;
}

int ncclCommUserRank(Communicator *communicator, int *rank) {
    *rank = communicator->rank;
    return SUCCESS;
}

/* A dead peer goes unnoticed, as it does over shared memory or NVLink. */
int ncclCommGetAsyncError(Communicator *communicator, int *error) {
    *error = SUCCESS;
    return SUCCESS;
}

int ncclCommRegister(Communicator *communicator, void *buffer, size_t size, void **handle) {
    *handle = buffer;
    return SUCCESS;
}

int ncclCommDeregister(Communicator *communicator, void *handle) { return SUCCESS; }
const char *ncclGetErrorString(int error) { return error ? "not supported by the pretend GPU" : "no error"; }
const char *ncclGetLastError(Communicator *communicator) { return ""; }
