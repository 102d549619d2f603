// What our stand-ins for libcuda.so.1 share: two cards, their contexts, and planted failures.
//
// STUB_VERSION, STUB_ARCH, STUB_SMS, STUB_SHARED, STUB_TIMEOUT and STUB_INTEGRATED describe the machine, and
// STUB_FAIL=name:status makes one function fail.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, FILE_NOT_FOUND = 301,
       ILLEGAL_STATE = 401, NOT_FOUND = 500, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED = 901 };
enum { FIRST_CONTEXT = 0xC0 };

typedef size_t Handle;
typedef struct { int id; _Alignas(8) int value; char rest[60]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; Handle stream; Attribute* attributes; unsigned count; } Config;

static __thread Handle context;
static int initialized;

static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

static int planted(const char* function) {
    const char* fail = getenv("STUB_FAIL");
    size_t length = strlen(function);
    return fail && !strncmp(fail, function, length) && fail[length] == ':' ? atoi(fail + length + 1) : 0;
}

#define FAIL_IF_PLANTED if (planted(__func__)) return planted(__func__)
#define NEED_CONTEXT FAIL_IF_PLANTED; if (!context) return INVALID_CONTEXT

// Entry points are found by name. Asking for a newer CUDA than the driver's finds nothing.
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
    void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) name = "cuGetProcAddress_v2";
    *function = version <= setting("STUB_VERSION", 13000) ? dlsym(self, name) : NULL;
    if (status) *status = !*function;
    return 0;
}
int cuGetProcAddress(const char* name, void** function, int version, uint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
int cuGetErrorName(int status, const char** name) {
    *name = status == FILE_NOT_FOUND ? "CUDA_ERROR_FILE_NOT_FOUND" : "CUDA_ERROR_UNKNOWN";
    return 0;
}
int cuGetErrorString(int status, const char** text) { return *text = "from the stub", 0; }

// Cards and contexts

int cuInit(unsigned flags) { FAIL_IF_PLANTED; return initialized = 1, 0; }
int cuDriverGetVersion(int* version) { return *version = setting("STUB_VERSION", 13000), 0; }
int cuDeviceGetCount(int* count) { return *count = 2, initialized ? 0 : NOT_INITIALIZED; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int length, int device) {
    return snprintf(name, length, "Stub %d", device), 0;
}
int cuDeviceGetPCIBusId(char* id, int length, int device) { return snprintf(id, length, "FFFF:FF:1F.%d", device), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    switch (attribute) {
        case 16: return *value = setting("STUB_SMS", 132) + device, 0;
        case 17: return *value = setting("STUB_TIMEOUT", 0), 0;
        case 18: return *value = setting("STUB_INTEGRATED", 0), 0;
        case 75: return *value = setting("STUB_ARCH", 90) / 10, 0;
        case 76: return *value = setting("STUB_ARCH", 90) % 10, 0;
        case 97: return *value = setting("STUB_SHARED", 227 << 10), 0;
        default: return INVALID_VALUE;
    }
}
int cuDevicePrimaryCtxRetain(Handle* out, int device) {
    FAIL_IF_PLANTED;
    return *out = FIRST_CONTEXT + device, 0;
}
int cuCtxGetCurrent(Handle* handle) { return *handle = context, 0; }
int cuCtxSetCurrent(Handle handle) { return context = handle, 0; }
