// The C interface that machine.py calls. A function that can fault returns false and fills in a Report.
#include <memory>
#include <new>

#include "collectives.h"
#include "floats.h"
#include "integers.h"
#include "memory_access.h"
#include "schedule.h"
#include "tensor_cores.h"
#include "wgmma.h"

// Kept between launches to save setting it up. A fault leaves it in no known state.
struct Multiprocessor {
  SharedMemory shared;
  Warp warps[MAX_WARPS];
};

struct Machine {
  GlobalMemory global;
  std::unique_ptr<Multiprocessor> multiprocessor;
};

template <class Work>
bool attempt(Report* report, Work work) {
  try {
    work();
    return true;
  } catch (const Fault& fault) {
    snprintf(report->what, sizeof report->what, "%s", fault.what.c_str());
  } catch (const std::bad_alloc&) {
    snprintf(report->what, sizeof report->what, "the host is out of memory");
  }
  return false;
}

static u8* host_span(Machine* machine, u64 address, u64 count, Access access) {
  return machine->global.find(address, count, access).span(GlobalMemory::offset_of(address), count);
}

#pragma GCC visibility push(default)
extern "C" {

void list_rules(void (*visit)(const char* pattern, const char* signature, Handler run, Flow flow)) {
  Rules rules;
  add_integer_rules(rules);
  add_float_rules(rules);
  add_memory_rules(rules);
  add_collective_rules(rules);
  add_tensor_core_rules(rules);
  add_wgmma_rules(rules);
  for (const Rule& rule : rules.all) visit(rule.pattern.c_str(), rule.signature.c_str(), rule.run, rule.flow);
}

Machine* create_machine() { return new Machine(); }

void destroy_machine(Machine* machine) { delete machine; }

bool allocate(Machine* machine, Report* report, u64 count, u64* address) {
  return attempt(report, [&] { *address = machine->global.allocate(count); });
}

bool release(Machine* machine, Report* report, u64 address) {
  return attempt(report, [&] { machine->global.release(address); });
}

bool copy_to_device(Machine* machine, Report* report, u64 address, const u8* host, u64 count) {
  return attempt(report, [&] { memcpy(host_span(machine, address, count, Access::Write), host, count); });
}

bool copy_to_host(Machine* machine, Report* report, u8* host, u64 address, u64 count) {
  return attempt(report, [&] { memcpy(host, host_span(machine, address, count, Access::Read), count); });
}

bool fill(Machine* machine, Report* report, u64 address, u64 byte, u64 count) {
  return attempt(report, [&] {
    machine->global.find(address, count, Access::Write).fill(GlobalMemory::offset_of(address), byte, count);
  });
}

bool launch(Machine* machine, Report* report, const Launch* launch) {
  return attempt(report, [&] {
    auto sm = std::move(machine->multiprocessor);
    if (!sm || sm->shared.races.is_worn_out()) sm = std::make_unique<Multiprocessor>();
    Scheduler scheduler(*launch, machine->global, sm->shared, {sm->warps, (launch->threads + LANES - 1) / LANES});
    try {
      scheduler.run_grid();
    } catch (const Fault& fault) {
      scheduler.describe(fault, *report);
      throw;
    }
    machine->multiprocessor = std::move(sm);
  });
}
}
#pragma GCC visibility pop
