#include "runtime/job.h"

#include <xxhash.h>

#include <typeinfo>

#include "cotan/parallel.h"
#include "ir/fail.h"
#include "ir/format.h"
#include "ir/stowage.h"
#include "runtime/mpi.h"

namespace cotan {
namespace {

// A rank brings to a meeting the fingerprint of its claim, then this mark or an `ErrorKind` as a digit, then its answer
// or its error's message.
constexpr char kSucceeded = '+';

std::string claim_of(std::string_view purpose, const Identity& identity) {
  std::vector<std::string> texts{std::string(purpose)};
  for (const auto& [subject, description] : identity) texts.insert(texts.end(), {subject, description});
  return pack(texts);
}

Identity identity_in(const std::vector<std::string>& claim) {
  Identity identity;
  for (size_t i = 1; i + 1 < claim.size(); i += 2) identity[claim[i]] = claim[i + 1];
  return identity;
}

std::string report_of(ErrorKind kind, const char* message) {
  return fmt::format("{}{}", static_cast<int>(kind), message);
}

}  // namespace

void require_same(const Identity& first, const Identity& second, std::string_view first_source,
                  std::string_view second_source) {
  const auto entry = [](const Identity& identity, const std::string& subject) {
    return identity.contains(subject) ? identity.at(subject) : "none";
  };
  for (const Identity* side : {&first, &second}) {
    for (const auto& [subject, description] : *side) {
      require(entry(first, subject) == entry(second, subject), "the {} differs: {} has {}, and {} has {}", subject,
              first_source, entry(first, subject), second_source, entry(second, subject));
    }
  }
}

std::string fingerprint(const Tensor& tensor) {
  const Tensor present = Stowage::lease(tensor);
  const std::string_view bytes(static_cast<const char*>(present.raw()), present.byte_count());
  return fmt::format("{} with hash {}", tensor.type(), fingerprint(bytes));
}

std::string fingerprint(std::string_view text) { return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size())); }

std::string pack(const std::vector<std::string>& texts) {
  std::string packed;
  for (const std::string& text : texts) packed += fmt::format("{}:{}", text.size(), text);
  return packed;
}

std::vector<std::string> unpack(std::string_view packed) {
  std::vector<std::string> texts;
  while (!packed.empty()) {
    const size_t start = packed.find(':') + 1, size = std::stoul(std::string(packed.substr(0, start)));
    texts.emplace_back(packed.substr(start, size));
    packed.remove_prefix(start + size);
  }
  return texts;
}

Job::Job(bool across_ranks) : mpi_(across_ranks && rank_count() > 1 ? &Mpi::world() : nullptr) {}

int Job::rank() const { return mpi_ ? this_rank() : 0; }
int Job::size() const { return mpi_ ? rank_count() : 1; }

std::unique_lock<std::recursive_mutex> Job::take_turn() const {
  return mpi_ ? std::unique_lock(mpi_->turn) : std::unique_lock<std::recursive_mutex>();
}

std::vector<std::string> Job::gather(std::string_view text) const {
  std::vector<std::string> texts;
  for (std::optional<std::string>& given : mpi_->gather(text)) {
    if (!given) throw JobError(ErrorKind::Device, fmt::format("rank {} has ended before the others", texts.size()));
    texts.push_back(std::move(*given));
  }
  return texts;
}

void Job::name_difference(std::string_view claim) const {
  const std::vector<std::string> claims = gather(claim);
  const size_t other = std::ranges::find_if(claims, [&](auto& each) { return each != claims[0]; }) - claims.begin();
  const std::vector<std::string> first = unpack(claims[0]), second = unpack(claims.at(other));
  try {
    require(first[0] == second[0], "rank 0 is {}, and rank {} is {}; all must make the same calls", first[0], other,
            second[0]);
    require_same(identity_in(first), identity_in(second), "rank 0", fmt::format("rank {}", other));
  } catch (const Error& error) {
    throw JobError(error.kind(), fmt::format("the ranks disagree: {}", error.what()));
  }
  throw JobError(ErrorKind::InvalidArgument, "the ranks disagree");
}

std::vector<std::string> Job::meet(std::string_view purpose, const Identity& identity,
                                   const std::function<std::string()>& work) const {
  if (!mpi_) return {work()};
  const auto turn = take_turn();
  std::string report;
  std::exception_ptr foreign;  // such as a callback's, which its caller should get back as it was
  try {
    report = kSucceeded + work();
  } catch (const Error& error) {
    report = report_of(error.kind(), error.what());
    if (typeid(error) != typeid(Error)) foreign = std::current_exception();
  } catch (const std::exception& error) {
    report = report_of(ErrorKind::Internal, error.what());
    foreign = std::current_exception();
  }

  const std::string claim = claim_of(purpose, identity), mark = fingerprint(claim);
  std::vector<std::string> reports = gather(mark + report);
  if (!std::ranges::all_of(reports, [&](auto& each) { return each.starts_with(mark); })) name_difference(claim);
  if (foreign) std::rethrow_exception(foreign);
  for (size_t rank = 0; rank < reports.size(); ++rank) {
    const char outcome = reports[rank][mark.size()];
    reports[rank].erase(0, mark.size() + 1);
    if (outcome == kSucceeded) continue;
    throw JobError(static_cast<ErrorKind>(outcome - '0'), fmt::format("rank {}: {}", rank, reports[rank]));
  }
  return reports;
}

void Job::agree(std::string_view purpose, const Identity& identity, const std::function<void()>& work) const {
  meet(purpose, identity, [&] {
    if (work) work();
    return std::string();
  });
}

bool Job::any(std::string_view purpose, bool condition) const {
  if (!mpi_) return condition;
  return std::ranges::count(meet(purpose, {}, [&] { return condition ? "yes" : "no"; }), "yes") > 0;
}

Tensor Job::from_first_rank(std::string_view purpose, const std::function<Tensor()>& read) const {
  if (!mpi_) return read();
  const auto turn = take_turn();
  Tensor tensor;
  const std::vector<std::string> type = unpack(meet(purpose, {}, [&] {
    if (rank() > 0) return std::string();
    tensor = read().to(Device::Cpu).clone();
    std::vector<std::string> numbers{std::to_string(static_cast<int>(tensor.dtype()))};
    for (const int64_t size : tensor.shape()) numbers.push_back(std::to_string(size));
    return pack(numbers);
  })[0]);
  agree(purpose, {}, [&] {
    Ints shape;
    for (size_t axis = 1; axis < type.size(); ++axis) shape.push_back(std::stoll(type[axis]));
    if (rank() > 0) tensor = Tensor::empty(shape, static_cast<DType>(std::stoi(type[0])));
  });
  mpi_->broadcast({static_cast<std::byte*>(tensor.mutable_raw()), tensor.byte_count()});
  return tensor;
}

}  // namespace cotan
