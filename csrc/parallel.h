// Shares out independent tasks among torch's own OpenMP threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <new>

namespace logits {

// Hands out task numbers from 0. A thread that gets less CPU time simply takes fewer tasks.
class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count) {}
  // Returns the next task, or -1 if none is left.
  int64_t take() {
    const int64_t task = next_++;
    return task < count_ ? task : -1;
  }

 private:
  const int64_t count_;
  std::atomic<int64_t> next_{0};
};

// Calls work(tasks) once on each thread. `values` is how many the tasks read or write in all.
template <class Work>
void in_parallel(int64_t count, int64_t values, int threads, Work work) {
  // A thread that has been woken spins for milliseconds before it sleeps again. Fewer values than
  // this take one thread a small part of that time.
  constexpr int64_t kWorthWaking = 1 << 19;
  Tasks tasks(count);
  std::atomic<bool> out_of_memory{false};
  // Use all threads or one: any other number would make OpenMP shrink and regrow the shared pool.
#pragma omp parallel num_threads(threads) if (count > 1 && values >= kWorthWaking)
  try {
    work(tasks);
  } catch (const std::bad_alloc&) {  // An exception must not leave a parallel region.
    out_of_memory = true;
  }
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace logits
