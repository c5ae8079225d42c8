/* Runs the kernels of a step on OpenMP's threads, or on the caller's if built without OpenMP. */
#include "launcher.h"
#include "sort.c"

#ifndef SYMOPT_LAUNCHER_API
#define SYMOPT_LAUNCHER_API
#endif

#ifdef _OPENMP
int omp_get_max_threads(void);
int omp_get_num_threads(void);
int omp_get_thread_num(void);
#endif

#define LONGEST_RUN 32 /* of chunks, which a thread draws at once */

/* Arithmetic rounds to nearest and traps nothing, whatever mode the caller has set. */
#if defined(__x86_64__)
typedef uint32_t float_mode;
static const float_mode PLAIN_MODE = 0x1F80, FLUSHING_MODE = 0x9FC0;

static float_mode swap_float_mode(float_mode mode) {
  float_mode before;
  __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(before) : "m"(mode) : "memory");
  return before;
}
#elif defined(__aarch64__)
typedef uint64_t float_mode;
static const float_mode PLAIN_MODE = 0, FLUSHING_MODE = 1 << 24;

static float_mode swap_float_mode(float_mode mode) {
  float_mode before;
  __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode) : "memory");
  return before;
}
#else
typedef int float_mode;
static const float_mode PLAIN_MODE = 0, FLUSHING_MODE = 0;

static float_mode swap_float_mode(float_mode mode) { return mode; }
#endif

static float_mode enter_kernels(const symopt_plan *plan) {
  return swap_float_mode(plan->flushes_subnormals ? FLUSHING_MODE : PLAIN_MODE);
}

static void run_chunks(const symopt_plan *plan, const symopt_launch *launch, int64_t first,
                       int64_t last) {
  launch->kernel(plan->image + launch->tensors_at, plan->image + launch->scalars_at, launch->rows,
                 first, last);
}

/* How many threads a large step uses, unless the caller names a count. */
SYMOPT_LAUNCHER_API int symopt_default_threads(int most) {
#ifdef _OPENMP
  const int threads = omp_get_max_threads();
  return threads < most ? threads : most;
#else
  (void)most;
  return 1;
#endif
}

#ifdef _OPENMP
/* Threads draw runs of chunks until none is left, so a slow or late core holds nobody up. */
static void share_chunks(const symopt_plan *plan, const symopt_launch *launch, int threads) {
  int64_t *next = (int64_t *)(plan->image + launch->tickets_at), first;
  int64_t run = launch->chunks / (LONGEST_RUN * threads) + 1;
  if (run > LONGEST_RUN) run = LONGEST_RUN;
  while ((first = __atomic_fetch_add(next, run, __ATOMIC_RELAXED)) < launch->chunks)
    run_chunks(plan, launch, first, first + run < launch->chunks ? first + run : launch->chunks);
}

/* The whole team calls it, though only the first `threads` work. Returns whether it may go on. */
static int sort_in_parallel(symopt_plan *plan, int threads) {
  if (threads > omp_get_num_threads()) threads = omp_get_num_threads();
  for (int phase = 0, phases = 1; phase < phases; ++phase) {
    phases = sort_phase(plan, phase, omp_get_thread_num(), threads);
#pragma omp barrier
    if (plan->has_bad_index) return 0; /* only phase 0 sets it, so all threads agree */
  }
  return 1;
}

static void launch_in_parallel(symopt_plan *plan, int sorts, int first, int last, int threads) {
  /* OpenMP ends the threads that a smaller team leaves out, and must then start them again. */
  const int pool = plan->shares_threads ? omp_get_max_threads() : 0;
  for (int k = first; k < last; ++k) *(int64_t *)(plan->image + plan->launches[k].tickets_at) = 0;
#pragma omp parallel num_threads(threads > pool ? threads : pool)
  {
    const float_mode before = enter_kernels(plan);
    const int goes_on = !sorts || sort_in_parallel(plan, threads);
    for (int k = first; goes_on && k < last; ++k) {
      if (k > first) {
#pragma omp barrier
      }
      if (omp_get_thread_num() < threads) share_chunks(plan, plan->launches + k, threads);
    }
    swap_float_mode(before);
  }
}
#endif

/* If `sorts`, it first makes the keys, and does no more if it must set `plan->has_bad_index`. */
static void sort_and_launch(symopt_plan *plan, int sorts, int first, int last, int threads) {
  plan->has_bad_index = 0;
  if (!threads) threads = symopt_default_threads((int)plan->most_threads);
#ifdef _OPENMP
  if (threads > 1) {
    launch_in_parallel(plan, sorts, first, last, threads);
    return;
  }
#endif
  if (sorts) sort_phase(plan, 0, 0, 1);
  const float_mode before = enter_kernels(plan);
  for (int k = first; !plan->has_bad_index && k < last; ++k)
    run_chunks(plan, plan->launches + k, 0, plan->launches[k].chunks);
  swap_float_mode(before);
}

/* Runs launches [first, last). `threads` is 0 for the default; with 1, OpenMP is never called. */
SYMOPT_LAUNCHER_API void symopt_launch_kernels(symopt_plan *plan, int first, int last,
                                               int threads) {
  sort_and_launch(plan, 0, first, last, threads);
}

/* Makes the keys of `plan->index_lists`. Returns 1 if an index is outside its table. */
SYMOPT_LAUNCHER_API int symopt_sort_indices(symopt_plan *plan, int threads) {
  sort_and_launch(plan, 1, 0, 0, threads);
  return (int)plan->has_bad_index;
}

static void copy(symopt_copies copies) {
  for (int64_t k = 0; k < copies.count; ++k)
    __builtin_memcpy(copies.each[k].to, copies.each[k].from, sizeof(symopt_value));
}

/* Most members have the hyperparameters and the count of the one before, and so its results. */
static int calculate(symopt_plan *plan, const symopt_calculation *each) {
  char *image = plan->image;
  const int64_t leaf_count = each->leaves, result_count = each->results;
  const int64_t *leaves_at = each->leaves_at, *results_at = each->results_at;
  symopt_value leaves[leaf_count], results[result_count];
  __builtin_memset(leaves, 0, sizeof leaves);
  for (int64_t member = 0; member < each->members; ++member) {
    int64_t differs = !member;
    for (int64_t k = 0; k < leaf_count; ++k) {
      const int64_t bits = ((const symopt_value *)(image + *leaves_at++))->i64;
      differs |= leaves[k].i64 ^ bits;
      leaves[k].i64 = bits;
    }
    if (differs && each->compute(leaves, results, &plan->refusal)) return 1;
    for (int64_t k = 0; k < result_count; ++k) {
      char *to = image + *results_at++;
      if (each->result_bytes[k] == 8) __builtin_memcpy(to, results + k, 8);
      else __builtin_memcpy(to, results + k, 4); /* a flag too, which has room for an int */
    }
  }
  return 0;
}

static int calculate_all(symopt_plan *plan, int late) {
  const float_mode before = swap_float_mode(PLAIN_MODE);
  int refused = 0;
  for (int64_t k = 0; k < plan->calculation_count && !refused; ++k)
    if (plan->calculations[k].late == late) refused = calculate(plan, plan->calculations + k);
  swap_float_mode(before);
  return refused;
}

/* A whole step. Returns 0, or else 1 or 2 if it was refused before or after the kernels: see
   `plan->has_bad_index` and `plan->refusal`. */
SYMOPT_LAUNCHER_API int symopt_take_step(symopt_plan *plan, int threads) {
  copy(plan->variables);
  if (calculate_all(plan, 0)) return 1;
  sort_and_launch(plan, plan->index_list_count > 0, 0, (int)plan->launch_count, threads);
  if (plan->has_bad_index) return 1;
  copy(plan->readbacks);
  if (plan->readbacks.count && calculate_all(plan, 1)) return 2;
  copy(plan->assigned);
  return 0;
}
