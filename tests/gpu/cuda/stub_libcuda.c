// A stand-in for NVIDIA's libcuda.so.1, with two cards whose memory is the host's.
//
// It writes each call to the file STUB_LOG as a line of JSON, and refuses what a real driver documents
// that it refuses. Kernels do not run; fills and copies run at once.
//
// A kernel's name gives the width of each parameter: "scale_844" takes 8, 4 and 4 bytes.

#include "stub_cards.h"

enum { STATIC_SHARED = 1024, TOTAL_BYTES = 1 << 26 };

typedef struct { char name[64]; int dynamic_shared, carveout; } Function;
typedef struct { int count; char nodes[16][512]; } Graph;

static int spoiled;
static Graph* capture;
static size_t used_bytes, next_handle = 0x1000;

static void write_line(const char* line) {
    FILE* file = fopen(getenv("STUB_LOG"), "a");
    fprintf(file, "%s\n", line);
    fclose(file);
}

#define NOT_IN_CAPTURE if (capture) return spoiled = 1, CAPTURE_UNSUPPORTED
#define FORMAT(line, fields, ...) snprintf(line, 512, "{\"call\": \"%s\", " fields "}", __func__, __VA_ARGS__)
#define LOG(...) do { char line[512]; FORMAT(line, __VA_ARGS__); write_line(line); } while (0)
// Work for the stream: logged now, or kept for each replay.
#define ENQUEUE(...) if (capture) FORMAT(capture->nodes[capture->count++], __VA_ARGS__); else LOG(__VA_ARGS__)

// Memory

int cuMemGetInfo(size_t* available, size_t* total) {
    NEED_CONTEXT;
    return *available = TOTAL_BYTES - used_bytes, *total = TOTAL_BYTES, 0;
}
int cuMemAlloc(char** address, size_t bytes) {
    NEED_CONTEXT;
    if (!bytes) return INVALID_VALUE;
    if (bytes > TOTAL_BYTES - used_bytes) return OUT_OF_MEMORY;
    size_t* block = aligned_alloc(256, (bytes + 511) / 256 * 256);
    used_bytes += *block = bytes;
    *address = (char*)block + 256;
    LOG("\"card\": %zu", context - FIRST_CONTEXT);
    return 0;
}
int cuMemFree(char* address) {
    NEED_CONTEXT;
    LOG("\"address\": %zu", (size_t)address);
    used_bytes -= *(size_t*)(address - 256);
    return free(address - 256), 0;
}
int cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
    NEED_CONTEXT;
    *address = malloc(bytes);
    LOG("\"address\": %zu, \"bytes\": %zu, \"flags\": %u", (size_t)*address, bytes, flags);
    return 0;
}
int cuMemcpyHtoDAsync(void* device, void* host, size_t bytes, Handle stream) {
    NEED_CONTEXT;
    LOG("\"host\": %zu, \"bytes\": %zu, \"stream\": %zu", (size_t)host, bytes, stream);
    return memcpy(device, host, bytes), 0;
}
int cuMemcpyDtoHAsync(void* host, void* device, size_t bytes, Handle stream) {
    NEED_CONTEXT;
    LOG("\"host\": %zu, \"bytes\": %zu, \"stream\": %zu", (size_t)host, bytes, stream);
    return memcpy(host, device, bytes), 0;
}
int cuMemsetD8Async(void* device, unsigned char byte, size_t bytes, Handle stream) {
    NEED_CONTEXT;
    ENQUEUE("\"byte\": %d, \"bytes\": %zu, \"stream\": %zu", byte, bytes, stream);
    if (!capture) memset(device, byte, bytes);
    return 0;
}

// Kernels

int cuModuleLoad(Handle* module, const char* path) {
    NEED_CONTEXT;
    if (access(path, R_OK)) return FILE_NOT_FOUND;
    LOG("\"path\": \"%s\", \"card\": %zu", path, context - FIRST_CONTEXT);
    return *module = next_handle++, 0;
}
int cuModuleUnload(Handle module) { LOG("\"module\": %zu", module); return 0; }
int cuModuleGetFunction(Function** function, Handle module, const char* name) {
    *function = calloc(1, sizeof(Function));
    strncpy((*function)->name, name, 63);
    (*function)->dynamic_shared = (48 << 10) - STATIC_SHARED;
    return 0;
}
int cuFuncGetAttribute(int* value, int attribute, Function* function) {
    return *value = STATIC_SHARED, attribute == 1 ? 0 : INVALID_VALUE;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
    if (attribute == 9) return function->carveout = value, 0;
    if (attribute != 8 || value + STATIC_SHARED > setting("STUB_SHARED", 227 << 10)) return INVALID_VALUE;
    return function->dynamic_shared = value, 0;
}

static int launch(const Config* config, Function* function, unsigned char** values, void** extra) {
    const unsigned *g = config->grid, *b = config->block;
    if (!g[0] || !g[1] || !g[2] || !b[0] || !b[1] || !b[2] || extra) return INVALID_VALUE;
    if (config->shared > (unsigned)function->dynamic_shared) return INVALID_VALUE;
    // The one attribute that it knows is programmatic stream serialization.
    if (config->count > 1 || (config->count && config->attributes->id != 6)) return INVALID_VALUE;
    char hex[256] = "", *end = hex;
    for (const char* width = strrchr(function->name, '_') + 1; *width; ++width, ++values)
        for (int i = 0; i < *width - '0'; ++i) end += sprintf(end, "%02x", (*values)[i]);
    ENQUEUE("\"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared\": %u, \"arguments\": \"%s\", "
            "\"stream\": %zu, \"early\": %d, \"carveout\": %d", g[0], g[1], g[2], b[0], b[1], b[2],
            config->shared, hex, config->stream, config->count ? config->attributes->value : 0, function->carveout);
    return 0;
}
int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Handle stream, unsigned char** values, void** extra) {
    NEED_CONTEXT;
    return launch(&(Config){{gx, gy, gz}, {bx, by, bz}, shared, stream}, function, values, extra);
}
int cuLaunchKernelEx(const Config* config, Function* function, unsigned char** values, void** extra) {
    NEED_CONTEXT;
    return launch(config, function, values, extra);
}

// Streams and events. An event's time in milliseconds is 250 times its handle.

int cuStreamCreate(Handle* stream, unsigned flags) {
    NEED_CONTEXT;
    *stream = next_handle++;
    LOG("\"stream\": %zu, \"flags\": %u", *stream, flags);
    return 0;
}
int cuStreamSynchronize(Handle stream) {
    NEED_CONTEXT;
    NOT_IN_CAPTURE;
    LOG("\"stream\": %zu", stream);
    return 0;
}
int cuStreamQuery(Handle stream) { NEED_CONTEXT; NOT_IN_CAPTURE; return 0; }
int cuEventQuery(Handle event) { NEED_CONTEXT; return 0; }
int cuEventCreate(Handle* event, unsigned flags) {
    NEED_CONTEXT;
    return *event = next_handle++, flags ? INVALID_VALUE : 0;
}
int cuEventRecord(Handle event, Handle stream) {
    LOG("\"event\": %zu, \"stream\": %zu", event, stream);
    return 0;
}
int cuEventSynchronize(Handle event) {
    NEED_CONTEXT;
    int (*holds_gil)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Check");
    LOG("\"event\": %zu, \"gil\": %d", event, holds_gil());
    return 0;
}
int cuEventElapsedTime(float* ms, Handle start, Handle end) { return *ms = 250.0f * (int)(end - start), 0; }
int cuEventDestroy(Handle event) { LOG("\"event\": %zu", event); return 0; }

// Graphs

int cuStreamBeginCapture(Handle stream, int mode) {
    NEED_CONTEXT;
    if (capture || !stream) return ILLEGAL_STATE;
    LOG("\"stream\": %zu, \"mode\": %d", stream, mode);
    return capture = calloc(1, sizeof(Graph)), spoiled = 0, 0;
}
int cuStreamEndCapture(Handle stream, Graph** graph) {
    if (!capture) return ILLEGAL_STATE;
    LOG("\"stream\": %zu", stream);
    *graph = spoiled ? NULL : capture;
    return capture = NULL, spoiled ? CAPTURE_INVALIDATED : 0;
}
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t flags) {
    NEED_CONTEXT;
    return *executable = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph)), 0;
}
int cuGraphUpload(Graph* executable, Handle stream) { LOG("\"stream\": %zu", stream); return 0; }
int cuGraphLaunch(Graph* executable, Handle stream) {
    NEED_CONTEXT;
    LOG("\"stream\": %zu", stream);
    for (int i = 0; i < executable->count; ++i) write_line(executable->nodes[i]);
    return 0;
}
int cuGraphDestroy(Graph* graph) { LOG("\"nodes\": %d", graph->count); return graph->count = 0, 0; }
int cuGraphExecDestroy(Graph* graph) { LOG("\"nodes\": %d", graph->count); return graph->count = 0, 0; }
