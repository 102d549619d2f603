// A work-stealing thread pool for loops that last microseconds.
//
// Each thread has a run of a loop's tasks, so that it streams through neighbouring weights. When that is done
// it steals from the ends of the others' runs. There is no barrier: a loop is over when its tasks are, so a
// thread that the system has not scheduled delays nobody unless it is inside a task.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <time.h>

#include <atomic>

#include "simd.h"

class Threads {
 public:
  static constexpr int MAX_THREADS = 1024;

  // Of those wanted, the caller is one. If the system refuses some, there are fewer.
  explicit Threads(int wanted) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 1 << 20);  // attention keeps its tile there
    for (; count_ < min(wanted, MAX_THREADS); count_++) {
      Worker& worker = workers_[count_];
      worker.pool = this;
      if (pthread_create(&worker.thread, &attributes, serve, &worker)) break;
    }
    pthread_attr_destroy(&attributes);
  }

  ~Threads() {
    stopping_ = true;
    announce();
    for (int index = 1; index < count_; index++) pthread_join(workers_[index].thread, nullptr);
  }

  int count() const { return count_; }

  // task(0) to task(tasks - 1), in any order and on any threads.
  template <class Task>
  void each(int64_t tasks, const Task& task) {
    if (tasks <= 1 || count_ == 1) {
      for (int64_t index = 0; index < tasks; index++) task(index);
      return;
    }
    task_ = &task;
    call_ = [](const void* own, int64_t index) { (*(const Task*)own)(index); };
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (int64_t index = 0; index < count_; index++) {
      uint64_t first = tasks * index / count_, stop = tasks * (index + 1) / count_;
      workers_[index].run.store(stop << 32 | first, std::memory_order_release);
    }
    announce();
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire); spins++) relax(spins);
  }

 private:
  static constexpr int PAUSES = 1024;               // before a waiting thread starts to yield its core
  static constexpr int64_t SPIN_NANOSECONDS = 2e6;  // before it sleeps: longer than the gap between steps

  struct alignas(128) Worker {
    std::atomic<uint64_t> run{0};  // the tasks not yet claimed: the first, and in the high half the stop
    Threads* pool;
    pthread_t thread;
  };

  // The next task of a run, its last for a thief, or -1. A loop cannot end while a claim is held, so
  // `task_` and `call_` are read only after one.
  static int64_t claim(Worker& worker, bool stealing) {
    uint64_t run = worker.run.load(std::memory_order_relaxed);
    while (uint32_t(run) < run >> 32) {
      uint64_t rest = stealing ? run - (1ull << 32) : run + 1;
      if (worker.run.compare_exchange_weak(run, rest, std::memory_order_acquire))
        return stealing ? rest >> 32 : uint32_t(run);
    }
    return -1;
  }

  void work(int own) {
    for (int turn = 0; turn < count_ && (!turn || unfinished_.load(std::memory_order_relaxed)); turn++) {
      int64_t done = 0;
      for (int64_t task; (task = claim(workers_[(own + turn) % count_], turn > 0)) >= 0; done++)
        call_(task_, task);
      if (done) unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  void announce() {
    loops_++;
    if (!sleepers_) return;
    pthread_mutex_lock(&mutex_);
    pthread_cond_broadcast(&woken_);
    pthread_mutex_unlock(&mutex_);
  }

  void await(uint64_t seen) {
    for (int64_t spins = 0, since = 0; loops_ == seen; relax(spins++)) {
      if (spins == PAUSES) since = nanoseconds();
      if (spins <= PAUSES || nanoseconds() - since < SPIN_NANOSECONDS) continue;
      pthread_mutex_lock(&mutex_);
      sleepers_++;
      while (loops_ == seen) pthread_cond_wait(&woken_, &mutex_);
      sleepers_--;
      pthread_mutex_unlock(&mutex_);
    }
  }

  static void* serve(void* worker) {
    Threads& pool = *((Worker*)worker)->pool;
    for (uint64_t seen = 0;;) {
      pool.await(seen);
      seen = pool.loops_;
      if (pool.stopping_) return nullptr;
      pool.work((Worker*)worker - pool.workers_);
    }
  }

  static void relax(int64_t spins) {
    if (spins >= PAUSES) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  static int64_t nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * int64_t(1e9) + now.tv_nsec;
  }

  alignas(128) std::atomic<uint64_t> loops_{0};
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  int count_ = 1;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t woken_ = PTHREAD_COND_INITIALIZER;
  Worker workers_[MAX_THREADS];
};
