/* A communicator is a file that all its ranks map. It holds the mailboxes through which their calls meet. */
#pragma once
#include "pretend.h"

enum { MAX_RANKS = 16, NCCL_INVALID_ARGUMENT = 4 };

typedef enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, ALL_TO_ALL, TRANSFER } Operation;

/* What the ranks must agree on. A call that differs between them never ends. */
typedef struct {
    Operation operation;
    int root;
    size_t share; /* The call's count, in bytes. */
} Signature;

typedef struct {
    _Atomic long posted, taken; /* The number of the last call to write here, and of the last to be received. */
    Signature signature;
    char data[LARGEST_MOVED];
} Mailbox;

typedef struct {
    _Atomic int joined;
    /* Collectives take turns with two boxes. No rank can start call n + 2 before all have ended call n. */
    Mailbox collectives[MAX_RANKS][2];
    Mailbox transfers[MAX_RANKS][MAX_RANKS]; /* By sender, then receiver. */
} Board;

/* Calls of one kind are numbered from 1 as they are made, and end in that order. */
typedef struct {
    _Atomic long made, ended;
} Sequence;

typedef struct {
    char name[200];
    Board *board;
    int size, rank, splits;
    _Atomic bool aborted;
    Sequence collectives, sends[MAX_RANKS], receives[MAX_RANKS];
} Communicator;
