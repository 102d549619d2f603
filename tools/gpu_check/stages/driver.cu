// Kernels that show what the driver gave them.

// out = the bits of each argument, then the shape of the launch. Widths alternate, so that padding matters.
extern "C" __global__ void echo(int a, unsigned long long b, float c, unsigned d, unsigned* out, float e) {
  if (threadIdx.x + blockIdx.x + blockIdx.y + blockIdx.z) return;
  const unsigned words[] = {unsigned(a), unsigned(b), unsigned(b >> 32), __float_as_uint(c), d,
                            __float_as_uint(e), gridDim.x, gridDim.y, gridDim.z, blockDim.x};
#pragma unroll
  for (int i = 0; i < 10; ++i) out[i] = words[i];
}

// Reverse `words` through dynamic shared memory. One block.
extern "C" __global__ void reverse(unsigned* words, int count) {
  extern __shared__ unsigned held[];
  for (int i = threadIdx.x; i < count; i += blockDim.x) held[i] = words[i];
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) words[i] = held[count - 1 - i];
}

// out += factor * in, a word for each thread. One block.
extern "C" __global__ void add_scaled(unsigned* out, const unsigned* in, unsigned factor) {
  out[threadIdx.x] += factor * in[threadIdx.x];
}
