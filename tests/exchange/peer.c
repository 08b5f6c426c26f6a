/* Another GPU library, which knows only the structs of Arrow's C Device interface and of DLPack.
 * It adds two columns of Int64 on a stream of its own, never waits, and releases its inputs as soon
 * as its kernel is queued. Given the CPU's memory, it adds there. */

#include <assert.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct ArrowSchema {
    const char *format, *name, *metadata;
    int64_t flags, n_children;
    struct ArrowSchema **children, *dictionary;
    void (*release)(struct ArrowSchema*);
    void* private_data;
};

struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void** buffers;
    struct ArrowArray **children, *dictionary;
    void (*release)(struct ArrowArray*);
    void* private_data;
};

struct ArrowDeviceArray {
    struct ArrowArray array;
    int64_t device_id;
    int32_t device_type;
    void* sync_event;
    int64_t reserved[3];
};

struct ArrowDeviceArrayStream {
    int32_t device_type;
    int (*get_schema)(struct ArrowDeviceArrayStream*, struct ArrowSchema*);
    int (*get_next)(struct ArrowDeviceArrayStream*, struct ArrowDeviceArray*);
    const char* (*get_last_error)(struct ArrowDeviceArrayStream*);
    void (*release)(struct ArrowDeviceArrayStream*);
    void* private_data;
};

struct DLManagedTensorVersioned {
    struct { uint32_t major, minor; } version;
    void* manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned*);
    uint64_t flags;
    struct {
        void* data;
        struct { int32_t device_type, device_id; } device;
        int32_t ndim;
        struct { uint8_t code, bits; uint16_t lanes; } dtype;
        int64_t *shape, *strides;
        uint64_t byte_offset;
    } dl_tensor;
};

enum { CPU = 1, NOT_READY = 600 };

static void *cuda, *context, *stream, *kernel;
static atomic_int live_results;

#define TRY(name, ...) ((int (*)())dlsym(cuda, #name))(__VA_ARGS__)
#define CALL(...) do { int code = TRY(__VA_ARGS__); assert(code == 0); } while (0)
#define ON_GPU(calls) do { void* popped; CALL(cuCtxPushCurrent_v2, context); calls; CALL(cuCtxPopCurrent_v2, &popped); } while (0)

/* Gives its stream. */
void* peer_open_gpu(int ordinal, const char* ptx) {
    void* module;
    cuda = dlopen("libcuda.so.1", RTLD_LAZY);
    CALL(cuDevicePrimaryCtxRetain, &context, ordinal);
    ON_GPU({
        CALL(cuStreamCreate, &stream, 1);
        CALL(cuModuleLoadData, &module, ptx);
        CALL(cuModuleGetFunction, &kernel, module, "add");
    });
    return stream;
}

int peer_live_results(void) { return live_results; }

struct Result {
    int64_t *values, rows;
    void* event;
    const void *buffers[2], *no_validity;
    struct ArrowArray child, *children;
    struct DLManagedTensorVersioned tensor;
};

static struct Result* add(const int64_t* left, const int64_t* right, int64_t rows, int device_type) {
    struct Result* result = calloc(1, sizeof *result);
    result->rows = rows;
    live_results++;
    if (device_type == CPU) {
        result->values = malloc(8 * rows + 1);
        for (int64_t row = 0; row < rows; row++) result->values[row] = (uint64_t)left[row] + right[row];
        return result;
    }
    void* arguments[] = {&left, &right, &result->values, &rows};
    ON_GPU({
        CALL(cuMemAllocAsync, &result->values, (size_t)(8 * rows + 1), stream);
        CALL(cuLaunchKernel, kernel, (unsigned)(rows / 256 + 1), 1, 1, 256, 1, 1, 0, stream, arguments, NULL);
        CALL(cuEventCreate, &result->event, 2);
        CALL(cuEventRecord, result->event, stream);
    });
    return result;
}

static void forget(struct Result* result) {
    if (!result->event) free(result->values);
    else ON_GPU({
        CALL(cuMemFreeAsync, result->values, stream);
        CALL(cuEventDestroy_v2, result->event);
    });
    free(result);
    live_results--;
}

static void release_child(struct ArrowArray* array) { array->release = NULL; }

static void release_root(struct ArrowArray* array) {
    forget(array->private_data);
    array->release = NULL;
}

static void release_schema(struct ArrowSchema* schema) { schema->release = NULL; }

void peer_schema(struct ArrowSchema* out) {
    static struct ArrowSchema sum = {.format = "l", .name = "sum", .release = release_schema}, *children = &sum;
    *out = (struct ArrowSchema){.format = "+s", .n_children = 1, .children = &children, .release = release_schema};
}

/* Takes over `batch`, and tells whether its event had yet to pass once the kernel was queued. */
int peer_add(struct ArrowDeviceArray* batch, const struct ArrowSchema* schema, struct ArrowDeviceArray* out) {
    assert(!strcmp(schema->format, "+s") && schema->n_children == 2 && batch->array.n_children == 2);
    assert(!batch->reserved[0] && !batch->reserved[1] && !batch->reserved[2] && !batch->array.offset);
    struct ArrowArray columns[2];
    const int64_t* values[2];
    for (int i = 0; i < 2; i++) {
        assert(!strcmp(schema->children[i]->format, "l") && batch->array.children[i]->null_count == 0);
        columns[i] = *batch->array.children[i];
        batch->array.children[i]->release = NULL;
        values[i] = (const int64_t*)columns[i].buffers[1] + columns[i].offset;
    }
    int was_in_flight = 0;
    void** event = batch->sync_event;
    if (event) ON_GPU(CALL(cuStreamWaitEvent, stream, *event, 0));
    struct Result* sum = add(values[0], values[1], batch->array.length, batch->device_type);
    if (event) ON_GPU(was_in_flight = TRY(cuEventQuery, *event) == NOT_READY);

    sum->buffers[1] = sum->values;
    sum->child = (struct ArrowArray){.length = sum->rows, .n_buffers = 2, .buffers = sum->buffers, .release = release_child};
    sum->children = &sum->child;
    *out = (struct ArrowDeviceArray){
        .array = {.length = sum->rows, .n_buffers = 1, .n_children = 1, .buffers = &sum->no_validity,
                  .children = &sum->children, .release = release_root, .private_data = sum},
        .device_id = batch->device_id,
        .device_type = batch->device_type,
        .sync_event = sum->event ? &sum->event : NULL,
        .reserved = {7, 7, 7}, /* As some producers leave it. */
    };
    batch->array.release(&batch->array);
    for (int i = 0; i < 2; i++) columns[i].release(&columns[i]);
    assert(!batch->array.release && !columns[0].release);
    return was_in_flight;
}

struct Relay {
    struct ArrowDeviceArrayStream source;
    struct ArrowSchema schema;
};

static int relay_schema(struct ArrowDeviceArrayStream* self, struct ArrowSchema* out) {
    (void)self;
    peer_schema(out);
    return 0;
}

static int relay_next(struct ArrowDeviceArrayStream* self, struct ArrowDeviceArray* out) {
    struct Relay* relay = self->private_data;
    struct ArrowDeviceArray batch;
    int code = relay->source.get_next(&relay->source, &batch);
    if (code == 0 && batch.array.release) peer_add(&batch, &relay->schema, out);
    else out->array.release = NULL;
    return code;
}

static const char* relay_error(struct ArrowDeviceArrayStream* self) {
    struct Relay* relay = self->private_data;
    return relay->source.get_last_error(&relay->source);
}

static void relay_release(struct ArrowDeviceArrayStream* self) {
    struct Relay* relay = self->private_data;
    relay->source.release(&relay->source);
    relay->schema.release(&relay->schema);
    free(relay);
    self->release = NULL;
}

/* Replaces a stream by that of its batches' sums. */
void peer_add_each(struct ArrowDeviceArrayStream* batches) {
    struct Relay* relay = malloc(sizeof *relay);
    relay->source = *batches;
    int code = relay->source.get_schema(&relay->source, &relay->schema);
    assert(code == 0);
    *batches = (struct ArrowDeviceArrayStream){batches->device_type, relay_schema, relay_next, relay_error, relay_release, relay};
}

static void delete_tensor(struct DLManagedTensorVersioned* tensor) { forget(tensor->manager_ctx); }

/* Takes over a column-major matrix that is ready on the peer's stream, and gives its rows' sums. */
struct DLManagedTensorVersioned* peer_add_columns(struct DLManagedTensorVersioned* matrix) {
    assert(matrix->version.major == 1 && matrix->flags == 1 && matrix->dl_tensor.ndim == 2);
    assert(matrix->dl_tensor.dtype.code == 0 && matrix->dl_tensor.dtype.bits == 64 && matrix->dl_tensor.dtype.lanes == 1);
    assert(matrix->dl_tensor.shape[1] == 2 && matrix->dl_tensor.strides[0] == 1);
    const int64_t* left = (const int64_t*)((char*)matrix->dl_tensor.data + matrix->dl_tensor.byte_offset);
    struct Result* sum = add(left, left + matrix->dl_tensor.strides[1], matrix->dl_tensor.shape[0], matrix->dl_tensor.device.device_type);
    sum->tensor = *matrix;
    sum->tensor.manager_ctx = sum;
    sum->tensor.deleter = delete_tensor;
    sum->tensor.dl_tensor.data = sum->values;
    sum->tensor.dl_tensor.byte_offset = 0;
    sum->tensor.dl_tensor.ndim = 1;
    sum->tensor.dl_tensor.shape = &sum->rows;
    sum->tensor.dl_tensor.strides = NULL;
    matrix->deleter(matrix);
    return &sum->tensor;
}
