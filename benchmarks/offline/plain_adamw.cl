/* AdamW as one would write it for one aligned tensor: a work-item for each four elements. */
#pragma OPENCL FP_CONTRACT OFF

#define ADAMW(T, w, g, m, v) { \
  const T grad = g, mean = beta1 * m + rest1 * grad, square = beta2 * v + rest2 * grad * grad; \
  w = w * shrink - step_size * mean / (sqrt(square) * correction + eps); \
  m = mean; \
  v = square; \
}

__attribute__((reqd_work_group_size(256, 1, 1)))
__kernel void adamw(
    __global float4 *w, __global const float4 *g, __global float4 *m, __global float4 *v, long size,
    float shrink, float step_size, float beta1, float rest1, float beta2, float rest2,
    float correction, float eps) {
  const long i = get_global_id(0);
  if (4 * i + 4 <= size) {
    ADAMW(float4, w[i], g[i], m[i], v[i])
  } else {
    for (long k = 4 * i; k < size; ++k)
      ADAMW(float, ((__global float *)w)[k], ((__global const float *)g)[k],
            ((__global float *)m)[k], ((__global float *)v)[k])
  }
}
