// A stand-in for a profiler: prints each NVTX range to the standard error as it begins and ends.
// The numbers are those of NVTX 3's nvtxTypes.h.
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>

enum { CALLBACKS_TABLE = 1, CORE_MODULE = 1 };
enum { RANGE_START_A = 5, RANGE_END = 7, RANGE_PUSH_A = 9, RANGE_POP = 11 };

typedef void (*Function)(void);
struct Callbacks {
    size_t size;
    int (*get_functions)(int module, Function ***table, unsigned *count);
};

static atomic_ulong last_id;
static _Thread_local uint64_t pushed[64];
static _Thread_local int depth;

static uint64_t start(const char *name) {
    unsigned long id = ++last_id;
    fprintf(stderr, "nvtx begin %lu %s\n", id, name);
    return id;
}

static void end(uint64_t id) { fprintf(stderr, "nvtx end %lu\n", (unsigned long)id); }

static int push(const char *name) {
    pushed[depth] = start(name);
    return depth++;
}

// A pop on a thread that pushed nothing ends range 0, which never began.
static int pop(void) {
    end(depth > 0 ? pushed[--depth] : 0);
    return depth;
}

int InitializeInjectionNvtx2(const void *(*get_table)(uint32_t id)) {
    const struct Callbacks *callbacks = get_table(CALLBACKS_TABLE);
    Function **table;
    unsigned count;
    if (!callbacks || !callbacks->get_functions(CORE_MODULE, &table, &count)) return 0;
    *table[RANGE_START_A] = (Function)start;
    *table[RANGE_END] = (Function)end;
    *table[RANGE_PUSH_A] = (Function)push;
    *table[RANGE_POP] = (Function)pop;
    return 1;
}
