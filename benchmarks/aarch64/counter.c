// A qemu plug-in that counts the instructions between the runner's two marks, and prints the counts at the second.
//
// conda-forge's qemu comes without its header, so the few functions of the plug-in interface are declared here.

#include <inttypes.h>
#include <stdio.h>

typedef uint64_t plugin_id;
struct block;
struct instruction;

size_t qemu_plugin_tb_n_insns(const struct block *);
struct instruction *qemu_plugin_tb_get_insn(const struct block *, size_t index);
size_t qemu_plugin_insn_data(const struct instruction *, void *bytes, size_t size);
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(plugin_id, struct block *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct block *, void (*)(unsigned cpu, void *data), int flags, void *data);
void qemu_plugin_register_vcpu_syscall_cb(
    plugin_id, void (*)(plugin_id, unsigned cpu, int64_t number, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t,
                        uint64_t, uint64_t, uint64_t));

int qemu_plugin_version = 3;  // the first with this form of qemu_plugin_insn_data

static uint64_t instructions, dot_products;
static int marks, has_other_thread;

// Matches SDOT and UDOT, by vector and by element.
static int is_dot_product(uint32_t word) {
  return (word & 0x9FE0FC00) == 0x0E809400 || (word & 0x9FC0F400) == 0x0F80E000;
}

// A block's two counts lie in the halves of `data`.
static void on_execution(unsigned cpu, void *data) {
  instructions += (uint32_t)(uintptr_t)data;
  dot_products += (uintptr_t)data >> 32;
  has_other_thread |= cpu != 0;
}

static void on_translation(plugin_id id, struct block *block) {
  uintptr_t size = qemu_plugin_tb_n_insns(block), dots = 0;
  for (size_t index = 0; index < size; index++) {
    uint32_t word;
    qemu_plugin_insn_data(qemu_plugin_tb_get_insn(block, index), &word, sizeof word);
    dots += is_dot_product(word);
  }
  qemu_plugin_register_vcpu_tb_exec_cb(block, on_execution, 0, (void *)(dots << 32 | size));
}

static void on_system_call(plugin_id id, unsigned cpu, int64_t number, uint64_t a1, uint64_t a2, uint64_t a3,
                           uint64_t a4, uint64_t a5, uint64_t a6, uint64_t a7, uint64_t a8) {
  if (number != MARK) return;
  if (marks++)
    dprintf(1, "\ncounts %" PRIu64 " %" PRIu64 " %d\n", instructions, dot_products, has_other_thread);
  instructions = dot_products = 0;
}

int qemu_plugin_install(plugin_id id, const void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  return 0;
}
