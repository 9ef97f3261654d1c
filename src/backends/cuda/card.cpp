// Opens cards, and launches kernels.
#include "backends/cuda/card.h"

#include "ir/fail.h"

namespace cotan::cuda {
namespace {

constexpr int kCooperativeAttribute = 2, kDependentLaunchAttribute = 6;
constexpr int kFirstEarlyArchitecture = 90, kFirstEarlyDriver = 12030;
constexpr uintptr_t kArgumentsFollow = 1, kTheirSizeFollows = 2;

struct OpenCards {
  std::mutex mutex;
  std::map<int, Card*> by_index;
};

OpenCards& open_cards() {
  static OpenCards& cards = *new OpenCards;
  return cards;
}

}  // namespace

CardFacts read_card_facts(int index) {
  const auto attribute = [&](CardAttribute which) {
    int value = 0;
    check(driver().get_card_attribute(&value, which, index), "describe the card");
    return value;
  };
  char name[256] = {};
  size_t bytes = 0;
  int version = 0;
  check(driver().get_version(&version), "give its version");
  check(driver().get_card_name(name, sizeof name - 1, index), "describe the card");
  check(driver().get_card_bytes(&bytes, index), "describe the card");
  const int architecture = read_architecture(index);
  return {.name = name,
          .architecture = architecture,
          .processors = attribute(CardAttribute::Processors),
          .shared_bytes = attribute(CardAttribute::SharedBytes),
          .memory_bytes = bytes,
          .has_memory_pools = attribute(CardAttribute::HasMemoryPools) != 0,
          .starts_kernels_early = architecture >= kFirstEarlyArchitecture && version >= kFirstEarlyDriver};
}

Card& Card::at(int index) {
  const std::lock_guard lock(open_cards().mutex);
  Card*& card = open_cards().by_index[index];
  if (!card) card = new Card(index);
  return *card;
}

std::vector<Card*> Card::opened() {
  const std::lock_guard lock(open_cards().mutex);
  std::vector<Card*> cards;
  for (const auto& [index, card] : open_cards().by_index)
    if (card) cards.push_back(card);
  return cards;
}

Card::Card(int index) : index_(index), facts_(read_card_facts(index)) {
  check(driver().retain_context(&context_, index), "open the card");
}

Card::Scope::~Scope() {
  Context popped = nullptr;
  if (is_pushed_) (void)driver().pop_context(&popped);
}

void Card::launch(Function kernel, const Launch& shape, std::span<const std::byte> arguments, Stream stream) const {
  if (shape.blocks > INT32_MAX)
    fail(ErrorKind::Unsupported, "a kernel needs {} blocks, which is more than CUDA allows", shape.blocks);
  size_t size = arguments.size();
  const void* const packed[] = {reinterpret_cast<void*>(kArgumentsFollow), arguments.data(),
                                reinterpret_cast<void*>(kTheirSizeFollows), &size, nullptr};
  const LaunchAttribute manner{shape.is_cooperative ? kCooperativeAttribute : kDependentLaunchAttribute, {1}};
  const LaunchConfig config{{static_cast<unsigned>(shape.blocks), 1, 1},
                            {static_cast<unsigned>(shape.threads), 1, 1},
                            static_cast<unsigned>(shape.shared_bytes),
                            stream,
                            &manner,
                            shape.is_cooperative || shape.starts_early};
  void* only = const_cast<std::byte*>(arguments.data());
  check(shape.takes_one_struct ? driver().launch(&config, kernel, &only, nullptr)
                               : driver().launch(&config, kernel, nullptr, packed),
        "launch a kernel");
}

}  // namespace cotan::cuda
