#include "compute/vulkan/spirv.h"

#include <algorithm>
#include <array>
#include <bit>

namespace millrace::vulkan {
namespace {

// The numbers of SPIR-V's specification.
enum Opcode : uint16_t {
  kOpExtension = 10,
  kOpExtInstImport = 11,
  kOpExtInst = 12,
  kOpExecutionMode = 16,
  kOpCapability = 17,
  kOpDecorate = 71,
  kOpConvertSToF = 111,
  kOpConvertUToF = 112,
  kOpFNegate = 127,
  kOpFAdd = 129,
  kOpFSub = 131,
  kOpFmaKhr = 4427,
};
constexpr size_t kHeaderWords = 5;
constexpr uint32_t kGlslFma = 50;
constexpr uint32_t kNoContraction = 42;
constexpr uint32_t kFmaCapability = 6030;
constexpr auto kFmaExtensionName = std::bit_cast<std::array<uint32_t, 3>>(std::to_array("SPV_KHR_fma"));

struct FloatMode {
  uint32_t capability;
  uint32_t execution_mode;
};
constexpr FloatMode kPreserveSubnormals{4464, 4459};
// This is also what turns off Metal's fast math.
constexpr FloatMode kPreserveSignedZeroInfNan{4466, 4461};

using Instruction = std::span<const uint32_t>;

uint16_t opcode_of(Instruction instruction) { return instruction[0] & 0xffff; }
bool is_fma(Instruction instruction) { return opcode_of(instruction) == kOpExtInst && instruction[4] == kGlslFma; }

// The kernels have no others.
bool is_float_arithmetic(Instruction instruction) {
  constexpr std::array kOpcodes = {kOpConvertSToF, kOpConvertUToF, kOpFNegate, kOpFAdd, kOpFSub};
  return is_fma(instruction) || std::ranges::count(kOpcodes, opcode_of(instruction)) > 0;
}

}  // namespace

std::vector<uint32_t> apply_float_rules(std::span<const uint32_t> spirv, const FloatRules& rules) {
  std::vector<Instruction> instructions;
  for (size_t at = kHeaderWords; at < spirv.size(); at += instructions.back().size())
    instructions.push_back(spirv.subspan(at, spirv[at] >> 16));
  std::vector<FloatMode> modes = {kPreserveSignedZeroInfNan};
  if (rules.keeps_subnormals) modes.push_back(kPreserveSubnormals);

  std::vector<uint32_t> words(spirv.begin(), spirv.begin() + kHeaderWords);
  const auto emit = [&](Opcode opcode, std::initializer_list<uint32_t> operands) {
    words.push_back(static_cast<uint32_t>(operands.size() + 1) << 16 | opcode);
    words.insert(words.end(), operands);
  };
  const auto is_first = [&](Instruction instruction, Opcode opcode) {
    return opcode_of(instruction) == opcode &&
           std::ranges::find(instructions, opcode, opcode_of)->data() == instruction.data();
  };
  for (const FloatMode& mode : modes) emit(kOpCapability, {mode.capability});
  if (rules.has_fma) emit(kOpCapability, {kFmaCapability});
  for (const Instruction instruction : instructions) {
    if (rules.has_fma && is_first(instruction, kOpExtInstImport))
      emit(kOpExtension, {kFmaExtensionName[0], kFmaExtensionName[1], kFmaExtensionName[2]});
    if (is_first(instruction, kOpExecutionMode)) {
      for (const FloatMode& mode : modes) emit(kOpExecutionMode, {instruction[1], mode.execution_mode, 32});
    }
    // For Metal, this would make each operation a call that is never optimized, and whose product loses -0.
    if (!rules.is_metal && is_first(instruction, kOpDecorate)) {
      for (const Instruction other : instructions) {
        if (is_float_arithmetic(other)) emit(kOpDecorate, {other[2], kNoContraction});
      }
    }
    if (rules.has_fma && is_fma(instruction)) {
      emit(kOpFmaKhr, {instruction[1], instruction[2], instruction[5], instruction[6], instruction[7]});
    } else {
      words.insert(words.end(), instruction.begin(), instruction.end());
    }
  }
  return words;
}

}  // namespace millrace::vulkan
