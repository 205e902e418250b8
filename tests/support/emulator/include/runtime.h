// Runs a grid on one host thread, with a fiber for each GPU thread, and checks every memory access.
//
// A kernel never sees a host address. Its pointers carry the number of their region in the top bits, so an
// index that is wrong by any distance is still checked against the array that it came from.
#pragma once

namespace emu_ {

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long;

#define EMU_INLINE inline __attribute__((always_inline))
#define EMU_HERE __builtin_LINE() * 1024 + __builtin_COLUMN() % 1024

constexpr u32 SIMD_WIDTH = 32, MAX_THREADS = 1024, MAX_REGIONS = 128, GROUP_BYTES = 32768;
constexpr u32 DEVICE = 1, CONSTANT = 2, THREADGROUP = 3;
constexpr u32 REGION_SHIFT = 48;
constexpr u8 POISON = 0xff;  // NaN in every floating type

// Mirrored in execution.py, like Region and Launch.
enum Fault : u64 {
  NONE, READ_OUTSIDE, WRITE_OUTSIDE, READ_ONLY, MISALIGNED, RACE,
  DIVERGENT_BARRIER, DIVERGENT_SIMD, TOO_MUCH_MEMORY, TRAP, UNEVEN_ARGUMENT,
};

struct Region {
  u8* data;
  u64 size;
  u8* written;  // a flag per byte; null where the region is read-only
};

struct Launch {
  u64 grid[3], group[3];
  Region* buffers;
  u64 buffer_count;
  u8* stacks;
  u64 stack_size;
  u64 fault, details[3], thread_index, group_position[3];
};

// ---- Fibers

struct Context { void *sp, *pc, *fp; };

// Every register is declared lost, so the compiler saves only what is live.
static EMU_INLINE void switch_to(Context* from, Context* to) {
#if defined(__x86_64__)
  asm volatile(
      "leaq 1f(%%rip), %%rax\n movq %%rsp, (%0)\n movq %%rax, 8(%0)\n movq %%rbp, 16(%0)\n"
      "movq (%1), %%rsp\n movq 16(%1), %%rbp\n jmpq *8(%1)\n1:"
      : "+D"(from), "+S"(to) :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "memory", "cc",
        "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
        "xmm12", "xmm13", "xmm14", "xmm15");
#elif defined(__aarch64__)
  register Context* x0 asm("x0") = from;
  register Context* x1 asm("x1") = to;
  asm volatile(
      "adr x3, 1f\n mov x2, sp\n stp x2, x3, [%0]\n str x29, [%0, 16]\n"
      "ldp x2, x3, [%1]\n ldr x29, [%1, 16]\n mov sp, x2\n br x3\n1:"
      : "+r"(x0), "+r"(x1) :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16",
        "x17", "x18", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "lr", "memory",
        "cc", "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14",
        "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27", "v28",
        "v29", "v30", "v31");
#else
#error "The emulator switches fibers on x86-64 and arm64 only."
#endif
}

enum Wait : u32 { FINISHED, GROUP_BARRIER, GROUP_FENCE, SIMD_BARRIER, SIMD_OPERATION };

struct Thread;
// Runs once when a whole simdgroup has arrived, and rewrites each lane's operand.
using Combine = void (*)(Thread* lanes, u32 count);

struct Thread {
  Context context;
  Wait wait;
  u32 site;  // where in the source it waits
  Combine combine;
  void* operand;
  u32 index;
};

static Launch* launch;
static Region regions[MAX_REGIONS];
static Thread threads[MAX_THREADS], *current;
static Context scheduler;
static u32 group_position[3], group_size[3], thread_count;

[[noreturn]] __attribute__((noinline, cold)) static void fail(Fault fault, u64 a = 0, u64 b = 0, u64 c = 0) {
  launch->fault = fault;
  launch->details[0] = a, launch->details[1] = b, launch->details[2] = c;
  switch_to(&current->context, &scheduler);
  __builtin_unreachable();
}

static EMU_INLINE void wait(Wait kind, u32 site, Combine combine = nullptr, void* operand = nullptr) {
  Thread* self = current;
  self->wait = kind, self->site = site, self->combine = combine, self->operand = operand;
  switch_to(&self->context, &scheduler);
}

// ---- Races in threadgroup memory

struct Touch { u32 time, thread_index; };

// When the running simdgroup last met the others, or its own lanes. A barrier with a memory flag publishes
// writes; any meeting orders reads before later writes.
struct Meetings { u32 group, simd; };

static u8 group_memory[GROUP_BYTES];
static Touch last_write[GROUP_BYTES], last_read[GROUP_BYTES];
static u32 group_bytes, now;
static Meetings published, met;
static bool watching_races;

static EMU_INLINE bool unordered(Touch earlier, Meetings since) {
  if (earlier.time < since.group || earlier.thread_index == current->index) return false;
  return earlier.thread_index / SIMD_WIDTH != current->index / SIMD_WIDTH || earlier.time >= since.simd;
}

__attribute__((noinline)) static void check_race(u64 region, u64 offset, u64 size, bool writing) {
  u64 first = regions[region].data + offset - group_memory;
  for (u64 at = first; at < first + size; at++) {
    Touch touch{now, current->index}, &read = last_read[at];
    if (writing ? unordered(read, met) : unordered(last_write[at], published)) fail(RACE, region, offset, writing);
    // Of two unordered readers the first is kept: it cannot run again before it meets the second.
    if (writing) last_write[at] = touch;
    else if (!unordered(read, met)) read = touch;
  }
}

// ---- Memory

constexpr u64 address_of(u64 region) { return (2 * region + 1) << (REGION_SHIFT - 1); }

static EMU_INLINE u8* access(u64 address, u32 space, u64 size, u64 alignment, bool writing, bool atomic) {
  u64 region = (address >> REGION_SHIFT) % MAX_REGIONS, offset = address - address_of(region);
  const Region& r = regions[region];
  if (long(offset) < 0 || offset + size > r.size) fail(writing ? WRITE_OUTSIDE : READ_OUTSIDE, region, offset, size);
  if (offset % alignment) fail(MISALIGNED, region, offset, alignment);
  if (space == THREADGROUP) {
    if (watching_races && !atomic) check_race(region, offset, size, writing);
  } else if (writing) {
    if (!r.written) fail(READ_ONLY, region, offset);
    __builtin_memset(r.written + offset, 1, size);
  }
  return r.data + offset;
}

}  // namespace emu_

// instrument.py routes the kernel's loads, stores and traps here, and writes the calls that declare its arrays.
extern "C" {
void emu_thread_body();
void emu_declare_arrays();

__attribute__((always_inline)) void* emu_access(
    emu_::u64 address, emu_::u32 space, emu_::u64 size, emu_::u64 alignment, emu_::u32 writing, emu_::u32 atomic) {
  return emu_::access(address, space, size, alignment, writing, atomic);
}

[[noreturn]] void emu_trap(emu_::u32 check) { emu_::fail(emu_::TRAP, check); }

void emu_declare_array(emu_::u64 region, emu_::u32 space, emu_::u8* data, emu_::u64 size) {
  using namespace emu_;
  if (space == THREADGROUP) {
    data = group_memory + group_bytes;
    group_bytes += (size + 15) / 16 * 16;
  }
  regions[region] = {data, size, nullptr};
}
}

// ---- Scheduling

namespace emu_ {

[[noreturn]] static void thread_main() {
  emu_thread_body();
  wait(FINISHED, 0);
  __builtin_unreachable();
}

static bool waits_with(Thread& one, Thread& other) {
  if (one.wait == other.wait && one.site == other.site && one.combine == other.combine) return true;
  bool simd = one.wait >= SIMD_BARRIER || other.wait >= SIMD_BARRIER;
  launch->fault = simd ? DIVERGENT_SIMD : DIVERGENT_BARRIER;
  launch->details[0] = one.site, launch->details[1] = other.site, launch->details[2] = other.index;
  current = &one;
  return false;
}

// Takes one simdgroup to its next threadgroup barrier, or to its end. False after a fault.
static bool run_simdgroup(Thread* lanes, u32 count) {
  published.simd = met.simd = 0;
  while (true) {
    for (u32 lane = 0; lane < count; lane++) {
      current = lanes + lane;
      switch_to(&scheduler, &current->context);
      if (launch->fault || !waits_with(lanes[lane], lanes[0])) return false;
    }
    if (lanes->wait < SIMD_BARRIER) return true;
    met.simd = ++now;
    if (lanes->wait == SIMD_BARRIER) published.simd = now;
    if (lanes->combine) lanes->combine(lanes, count);
    if (launch->fault) return false;
  }
}

static bool run_threadgroup(u64 turn) {
  __builtin_memset(group_memory, POISON, group_bytes);
  for (u32 i = 0; i < thread_count; i++) {
    u8* top = launch->stacks + (i + 1) * launch->stack_size;
#if defined(__x86_64__)
    top -= 8;  // as if a call had pushed its return address
#endif
    threads[i].context = {top, (void*)thread_main, nullptr};
    threads[i].index = i;
  }
  u32 simdgroups = (thread_count + SIMD_WIDTH - 1) / SIMD_WIDTH;
  published.group = met.group = ++now;
  for (;; turn++) {
    // The starting simdgroup and the direction both vary, so that no kernel can lean on an order.
    for (u32 i = 0; i < simdgroups; i++) {
      u32 first = (turn / 2 + (turn % 2 ? i : simdgroups - 1 - i)) % simdgroups * SIMD_WIDTH;
      u32 left = thread_count - first;
      if (!run_simdgroup(threads + first, left < SIMD_WIDTH ? left : SIMD_WIDTH)) return false;
    }
    for (u32 i = 1; i < simdgroups; i++)
      if (!waits_with(threads[i * SIMD_WIDTH], threads[0])) return false;
    if (threads->wait == FINISHED) return true;
    met.group = ++now;
    if (threads->wait == GROUP_FENCE) published.group = now;
  }
}

static u32 groups_along(int axis) { return (launch->grid[axis] + launch->group[axis] - 1) / launch->group[axis]; }

}  // namespace emu_

extern "C" __attribute__((visibility("default"))) void emu_run(emu_::Launch* request) {
  using namespace emu_;
  launch = request;
  for (u64 i = 0; i < launch->buffer_count; i++) regions[i] = launch->buffers[i];
  group_bytes = 0;
  emu_declare_arrays();
  if (group_bytes > GROUP_BYTES) {
    launch->fault = TOO_MUCH_MEMORY, launch->details[0] = group_bytes;
    return;
  }
  now = 0;
  __builtin_memset(last_write, 0, group_bytes * sizeof(Touch));
  __builtin_memset(last_read, 0, group_bytes * sizeof(Touch));

  // Last group first: one that reads an earlier group's output finds poison.
  u64 groups = u64(groups_along(0)) * groups_along(1) * groups_along(2);
  for (u64 group = groups; group-- > 0;) {
    thread_count = 1;
    for (u64 axis = 0, rest = group; axis < 3; rest /= groups_along(axis++)) {
      group_position[axis] = rest % groups_along(axis);
      u64 left = launch->grid[axis] - group_position[axis] * launch->group[axis];
      group_size[axis] = left < launch->group[axis] ? left : launch->group[axis];
      thread_count *= group_size[axis];
    }
    // Watching is slow and all groups run the same code, so a sample will do.
    watching_races = group < 8 || group % 17 == 0 || group == groups - 1;
    if (!run_threadgroup(group)) {
      launch->thread_index = current->index;
      for (int axis = 0; axis < 3; axis++) launch->group_position[axis] = group_position[axis];
      return;
    }
  }
}
