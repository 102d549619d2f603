// A libcuda.so.1 for whole programs at real sizes. It checks each launch against its cubin and the card's
// limits, and each address against the allocations. It runs nothing, and memory reads back as zeros.
//
// STUB_MIB is the card's memory. With STUB_KEEPS=1 copies and fills work, and only the kernels do not.
// STUB_HANG names a kernel that never ends: a call that would then wait for ever ends the process instead.
// One thread at a time may call it.

#include "../cuda/stub_cards.h"

#include <elf.h>
#include <sys/mman.h>
#include <time.h>

enum { NO_BINARY_FOR_GPU = 209, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum { PAGE_BYTES = 2 << 20, GRAPH_NODE_BYTES = 10 << 10, QUEUE = 1024, MAX_BLOCKS = 1 << 16, MAX_PARAMETERS = 64 };

typedef struct { char* start; size_t bytes; int on_host; } Block;
typedef struct { char name[64]; unsigned threads, widths[MAX_PARAMETERS]; int static_shared, dynamic_shared; } Function;
typedef struct { size_t nodes; } Graph;

static Block blocks[MAX_BLOCKS];
static int block_count;
static size_t used_bytes, queued;  // the latter counts from a kernel that hangs
static Graph* capture;

#define REFUSE(status, ...) return fprintf(stderr, "stand-in card: " __VA_ARGS__), fputc('\n', stderr), status
#define NOT_IN_CAPTURE if (capture) REFUSE(CAPTURE_UNSUPPORTED, "%s in a capture", __func__)
#define WAITS if (queued) fprintf(stderr, "stand-in card: %s waits for ever\n", __func__), _exit(99)

static int enqueue(void) {
    if (capture) return ++capture->nodes, 0;
    if (queued && ++queued > QUEUE) WAITS;
    return 0;
}

// Memory

static size_t total_bytes(void) { return (size_t)setting("STUB_MIB", 80 << 10) << 20; }
static size_t in_pages(size_t bytes) { return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

static Block* holder(const char* address, size_t bytes) {
    for (Block* block = blocks + block_count; block-- > blocks;)
        if (address >= block->start && address + bytes <= block->start + block->bytes) return block;
    return NULL;
}
static int allocate(char** address, size_t bytes, int on_host) {
    NOT_IN_CAPTURE; WAITS;
    if (!bytes || block_count == MAX_BLOCKS) return INVALID_VALUE;
    int access = on_host || setting("STUB_KEEPS", 0) ? PROT_READ | PROT_WRITE : PROT_NONE;
    *address = mmap(NULL, bytes + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*address == MAP_FAILED) return OUT_OF_MEMORY;
    return blocks[block_count++] = (Block){*address, bytes, on_host}, 0;
}
int cuMemGetInfo(size_t* available, size_t* total) {
    NEED_CONTEXT;
    return *total = total_bytes(), *available = *total - used_bytes, 0;
}
int cuMemAlloc(char** address, size_t bytes) {
    NEED_CONTEXT;
    int status = in_pages(bytes) > total_bytes() - used_bytes ? OUT_OF_MEMORY : allocate(address, bytes, 0);
    return used_bytes += status ? 0 : in_pages(bytes), status;
}
int cuMemHostAlloc(char** address, size_t bytes, unsigned flags) { NEED_CONTEXT; return allocate(address, bytes, 1); }
int cuMemFree(char* address) {
    NEED_CONTEXT; NOT_IN_CAPTURE; WAITS;
    Block* block = holder(address, 1);
    if (!block || block->start != address || block->on_host) REFUSE(INVALID_VALUE, "%p is no allocation", address);
    used_bytes -= in_pages(block->bytes);
    munmap(address, block->bytes + 1);
    return *block = blocks[--block_count], 0;
}

// One piece of work on these bytes. The stand-ins for cuBLAS and NCCL call it too.
int stand_in_touch(const char* address, size_t bytes) {
    NEED_CONTEXT;
    if (!holder(address, bytes)) REFUSE(ILLEGAL_ADDRESS, "%zu bytes at %p lie in no allocation", bytes, address);
    return enqueue();
}
static int copy(char* device, char* host, size_t bytes) {
    NOT_IN_CAPTURE;
    Block* pinned = holder(host, bytes);
    if (!pinned || !pinned->on_host) REFUSE(INVALID_VALUE, "a copy with %p, which is not pinned", host);
    return stand_in_touch(device, bytes);
}
int cuMemcpyHtoDAsync(char* device, char* host, size_t bytes, Handle stream) {
    int status = copy(device, host, bytes);
    if (!status && setting("STUB_KEEPS", 0)) memcpy(device, host, bytes);
    return status;
}
int cuMemcpyDtoHAsync(char* host, char* device, size_t bytes, Handle stream) {
    int status = copy(device, host, bytes);
    if (!status) setting("STUB_KEEPS", 0) ? memcpy(host, device, bytes) : memset(host, 0, bytes);
    return status;
}
int cuMemsetD8Async(char* device, unsigned char byte, size_t bytes, Handle stream) {
    int status = stand_in_touch(device, bytes);
    if (!status && !capture && setting("STUB_KEEPS", 0)) memset(device, byte, bytes);
    return status;
}

// Kernels. A cubin is an ELF file, whose section .nv.info.KERNEL is a list of attributes.

enum { SIZED_FORMAT = 4, MAX_THREADS = 0x05, PARAMETER = 0x17 };
typedef struct { uint8_t format, kind; uint16_t bytes; uint32_t words[]; } Note;

static Elf64_Shdr* section(Elf64_Ehdr* cubin, const char* prefix, const char* kernel) {
    Elf64_Shdr* all = (Elf64_Shdr*)((char*)cubin + cubin->e_shoff);
    char wanted[128], *names = (char*)cubin + all[cubin->e_shstrndx].sh_offset;
    snprintf(wanted, sizeof wanted, "%s%s", prefix, kernel);
    for (int i = 0; i < cubin->e_shnum; ++i)
        if (!strcmp(names + all[i].sh_name, wanted)) return all + i;
    return NULL;
}
int cuModuleLoad(Elf64_Ehdr** cubin, const char* path) {
    NEED_CONTEXT; NOT_IN_CAPTURE; WAITS;
    FILE* file = fopen(path, "rb");
    if (!file) return FILE_NOT_FOUND;
    size_t bytes = (fseek(file, 0, SEEK_END), ftell(file));
    *cubin = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    fclose(file);
    int arch = (*cubin)->e_flags >> ((*cubin)->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xFF, own = setting("STUB_ARCH", 90);
    if (arch / 10 != own / 10 || arch > own) REFUSE(NO_BINARY_FOR_GPU, "a cubin for sm_%d on sm_%d", arch, own);
    return 0;
}
int cuModuleUnload(Handle module) { return 0; }
int cuModuleGetFunction(Function** out, Elf64_Ehdr* cubin, const char* name) {
    Elf64_Shdr *info = section(cubin, ".nv.info.", name), *shared = section(cubin, ".nv.shared.", name);
    if (!info) return NOT_FOUND;
    Function* function = *out = calloc(1, sizeof(Function));
    snprintf(function->name, sizeof function->name, "%s", name);
    function->threads = 1024;
    // From sm_90, the section begins with the kibibyte that the system keeps in each block.
    function->static_shared = shared ? shared->sh_size - (setting("STUB_ARCH", 90) >= 90 && shared->sh_size >= 1024) * 1024 : 0;
    function->dynamic_shared = (48 << 10) - function->static_shared;
    for (char *at = (char*)cubin + info->sh_offset, *end = at + info->sh_size; at < end;) {
        Note* note = (Note*)at;
        if (note->kind == MAX_THREADS) function->threads = note->words[0];
        if (note->kind == PARAMETER) function->widths[note->words[1] & 0xFFFF] = note->words[2] >> 18;
        at += sizeof(Note) + (note->format == SIZED_FORMAT ? note->bytes : 0);
    }
    return 0;
}
int cuFuncGetAttribute(int* value, int attribute, Function* function) {
    return *value = function->static_shared, attribute == 1 ? 0 : INVALID_VALUE;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
    if (attribute == 9) return 0;  // the carve-out is a hint
    if (attribute != 8 || value + function->static_shared > setting("STUB_SHARED", 227 << 10)) return INVALID_VALUE;
    return function->dynamic_shared = value, 0;
}
int cuLaunchKernelEx(const Config* config, Function* function, char*** values, void** extra) {
    NEED_CONTEXT;
    const unsigned *grid = config->grid, threads = config->block[0] * config->block[1] * config->block[2];
    const char* name = function->name;
    if (grid[0] - 1 >= INT32_MAX || grid[1] - 1 >= UINT16_MAX || grid[2] - 1 >= UINT16_MAX)
        REFUSE(INVALID_VALUE, "%s has a grid of %u x %u x %u", name, grid[0], grid[1], grid[2]);
    if (threads - 1 >= function->threads) REFUSE(INVALID_VALUE, "%s has %u threads", name, threads);
    if (config->shared > (unsigned)function->dynamic_shared)
        REFUSE(INVALID_VALUE, "%s has %u bytes of shared memory", name, config->shared);
    if (config->count && setting("STUB_ARCH", 90) < 90) REFUSE(INVALID_VALUE, "%s overlaps before sm_90", name);
    for (int i = 0; function->widths[i]; ++i) {  // eight bytes that could be an address must be one
        char* address = function->widths[i] == 8 ? *values[i] : NULL;
        if (address && !((size_t)address >> 56) && !holder(address, 0))
            REFUSE(ILLEGAL_ADDRESS, "argument %d of %s lies in no allocation", i, name);
    }
    if (!capture && !queued && getenv("STUB_HANG") && !strcmp(getenv("STUB_HANG"), name)) queued = 1;
    return enqueue();
}
int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Handle stream, char*** values, void** extra) {
    return cuLaunchKernelEx(&(Config){{gx, gy, gz}, {bx, by, bz}, shared, stream}, function, values, extra);
}

// Streams and events. An event holds the host's time when it was recorded, and whether it will never come.

typedef struct { double milliseconds; int hung; } Event;

int cuStreamCreate(Handle* stream, unsigned flags) { NEED_CONTEXT; return *stream = 1 << 12, 0; }
int cuStreamQuery(Handle stream) { NEED_CONTEXT; NOT_IN_CAPTURE; return queued ? NOT_READY : 0; }
int cuStreamSynchronize(Handle stream) { NEED_CONTEXT; NOT_IN_CAPTURE; WAITS; return 0; }
int cuEventCreate(Event** event, unsigned flags) { NEED_CONTEXT; return *event = calloc(1, sizeof(Event)), 0; }
int cuEventRecord(Event* event, Handle stream) {
    NOT_IN_CAPTURE;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return *event = (Event){now.tv_sec * 1e3 + now.tv_nsec / 1e6, queued > 0}, enqueue();
}
int cuEventQuery(Event* event) { NEED_CONTEXT; return event->hung ? NOT_READY : 0; }
int cuEventSynchronize(Event* event) { NEED_CONTEXT; if (event->hung) WAITS; return 0; }
int cuEventElapsedTime(float* ms, Event* start, Event* end) { return *ms = end->milliseconds - start->milliseconds, 0; }
int cuEventDestroy(Event* event) { return free(event), 0; }

// Graphs, which take memory as they do on a card

int cuStreamBeginCapture(Handle stream, int mode) {
    NEED_CONTEXT;
    return capture ? ILLEGAL_STATE : (capture = calloc(1, sizeof(Graph)), 0);
}
int cuStreamEndCapture(Handle stream, Graph** graph) { return *graph = capture, capture = NULL, *graph ? 0 : ILLEGAL_STATE; }
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t flags) {
    NEED_CONTEXT; WAITS;
    if (graph->nodes * GRAPH_NODE_BYTES > total_bytes() - used_bytes) return OUT_OF_MEMORY;
    used_bytes += graph->nodes * GRAPH_NODE_BYTES;
    return *executable = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph)), 0;
}
int cuGraphUpload(Graph* executable, Handle stream) { return enqueue(); }
int cuGraphLaunch(Graph* executable, Handle stream) { NEED_CONTEXT; NOT_IN_CAPTURE; return enqueue(); }
int cuGraphDestroy(Graph* graph) { return free(graph), 0; }
int cuGraphExecDestroy(Graph* graph) { return used_bytes -= graph->nodes * GRAPH_NODE_BYTES, free(graph), 0; }
