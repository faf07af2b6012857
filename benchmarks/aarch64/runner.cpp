// Usage: runner FILE.pte METHOD INPUTS OUTPUTS
//
// Calls the method twice. The first call gives the outputs. The second, which finds everything packed and allocated,
// lies between the two marks that counter.c looks for.
//
// A file of tensors holds, for each, int64 numbers and then its bytes: type, rank, sizes and strides.

#include <unistd.h>

#include <fstream>
#include <iostream>
#include <list>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

using namespace executorch;

// The wheel has cpuinfo, which XNNPACK asks, but not its header. The result starts with the microarchitecture's number.
extern "C" bool cpuinfo_initialize();
extern "C" const uint32_t* cpuinfo_get_uarch(uint32_t index);
constexpr uint32_t kCortexA76 = 0x00300376;

[[noreturn]] static void fail(const std::string& reason) {
  std::cerr << reason << std::endl;
  exit(1);
}

static int64_t read_number(std::istream& file) {
  int64_t number = 0;
  file.read(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

static void write_number(std::ostream& file, int64_t number) {
  file.write(reinterpret_cast<char*>(&number), sizeof number);
}

static extension::TensorPtr read_tensor(std::istream& file, std::vector<char>& bytes) {
  auto type = static_cast<aten::ScalarType>(read_number(file));
  std::vector<aten::SizesType> sizes(read_number(file));
  std::vector<aten::StridesType> strides(sizes.size());
  for (auto& size : sizes) size = read_number(file);
  for (auto& stride : strides) stride = read_number(file);
  size_t count = runtime::elementSize(type);
  for (auto size : sizes) count *= size;
  bytes.resize(count + 16);  // XNNPACK may read that far past the end
  file.read(bytes.data(), count);
  return extension::from_blob(bytes.data(), sizes, strides, type);
}

static void write_tensor(std::ostream& file, const aten::Tensor& tensor) {
  write_number(file, static_cast<int64_t>(tensor.scalar_type()));
  write_number(file, tensor.dim());
  for (auto size : tensor.sizes()) write_number(file, size);
  for (auto stride : tensor.strides()) write_number(file, stride);
  file.write(tensor.const_data_ptr<char>(), tensor.nbytes());
}

int main(int argc, char** argv) {
  if (argc != 5) fail("Usage: runner FILE.pte METHOD INPUTS OUTPUTS");
  if (!cpuinfo_initialize() || *cpuinfo_get_uarch(0) != kCortexA76)
    fail("cpuinfo does not see a Cortex-A76, so XNNPACK would choose other kernels.");

  std::list<std::vector<char>> storage;
  std::vector<extension::TensorPtr> tensors;
  std::vector<runtime::EValue> inputs;
  for (std::ifstream file(argv[3], std::ios::binary); file.peek() != EOF;)
    inputs.emplace_back(*tensors.emplace_back(read_tensor(file, storage.emplace_back())));

  extension::Module module(argv[1]);
  auto call = [&] {
    auto outputs = module.execute(argv[2], inputs);
    if (!outputs.ok()) fail(std::string("ExecuTorch's error is ") + runtime::to_string(outputs.error()) + ".");
    return std::move(*outputs);
  };

  std::ofstream file(argv[4], std::ios::binary);
  for (const auto& output : call()) {
    if (!output.isTensor()) fail("The method returns something that is not a tensor.");
    write_tensor(file, output.toTensor());
  }
  if (!file.flush()) fail("The outputs cannot be written.");

  syscall(MARK);
  call();
  syscall(MARK);
}
