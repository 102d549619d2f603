// The stand-in card's cuBLAS. It checks a product's strides, and that its matrices lie in allocations.

#include <stddef.h>

enum { INVALID_VALUE = 7, EXECUTION_FAILED = 13, FLOAT32 = 0 };

int stand_in_touch(const char* address, size_t bytes);

static int check(const char* address, int type, int stride, int rows, int columns) {
    if (rows < 1 || columns < 1 || stride < rows) return INVALID_VALUE;
    size_t elements = (size_t)stride * (columns - 1) + rows;
    return stand_in_touch(address, elements * (type == FLOAT32 ? 4 : 2)) ? EXECUTION_FAILED : 0;
}

int cublasCreate_v2(void** handle) { return *handle = handle, 0; }
int cublasGetVersion_v2(void* handle, int* version) { return *version = 120901, 0; }
int cublasSetStream_v2(void* handle, void* stream) { return 0; }
int cublasSetWorkspace_v2(void* handle, char* address, size_t bytes) { return stand_in_touch(address, bytes); }
int cublasSetMathMode(void* handle, int mode) { return 0; }
int cublasGemmEx(void* handle, int turn_a, int turn_b, int m, int n, int k, float* alpha, char* a, int a_type,
                 int lda, char* b, int b_type, int ldb, float* beta, char* c, int c_type, int ldc, int compute,
                 int algorithm) {
    return check(a, a_type, lda, turn_a ? k : m, turn_a ? m : k) | check(b, b_type, ldb, turn_b ? n : k, turn_b ? k : n) |
           check(c, c_type, ldc, m, n);
}
