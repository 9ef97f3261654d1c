// A model's configuration. It remembers which keys were read, so that one that nobody knows is refused and not ignored.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "cotan/shape.h"

namespace cotan::models {

/// The largest number of layers, heads, channels, tokens or positions. A product of two such cannot overflow.
inline constexpr int64_t kLargestSize = int64_t{1} << 30;

/// A JSON object. Copies and nested objects share one record of what was read, so use it on one thread.
///
/// A key that is null counts as missing, and without a fallback a missing key is an error. Errors are
/// `ErrorKind::BadFile`, and name the file and the key.
class Settings {
 public:
  static Settings read(const std::filesystem::path& file);
  /// `origin` stands for the file in errors. A list at the top is read as an object with the one key "items".
  static Settings parse(std::string_view json, std::string origin);

  const std::string& origin() const;

  // These do not count as reading.

  bool has(std::string_view key) const;
  /// Whether the key is written as null, which may turn off what is on by default.
  bool is_null(std::string_view key) const;
  bool is_object(std::string_view key) const;
  std::vector<std::string> keys() const;

  bool flag(std::string_view key, std::optional<bool> fallback = {}) const;
  int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  /// From 1 to `kLargestSize`.
  int64_t size(std::string_view key, std::optional<int64_t> fallback = {}) const;
  /// Any number that is finite in f32.
  double real(std::string_view key, std::optional<double> fallback = {}) const;
  double positive(std::string_view key, std::optional<double> fallback = {}) const;
  /// From 0 to below 1, as for dropout.
  double rate(std::string_view key, std::optional<double> fallback = {}) const;
  std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;
  /// The place of the key's text among `known`. Any other text is refused.
  size_t choice(std::string_view key, std::span<const std::string_view> known,
                std::optional<std::string> fallback = {}) const;

  // A missing list or object is empty, and a single value is a list of one.

  Ints integers(std::string_view key) const;
  std::vector<double> reals(std::string_view key) const;
  std::vector<std::string> texts(std::string_view key) const;
  /// Its own keys must be read in turn, unless it is ignored.
  Settings object(std::string_view key) const;
  std::vector<Settings> objects(std::string_view key) const;

  /// Counts keys as read, with all that they hold, because they make no difference here.
  void ignore(std::initializer_list<std::string_view> keys) const;
  /// Refuses the key unless it is missing, or has this value, which is JSON: `only("is_causal", "true")`.
  void only(std::string_view key, std::string_view json) const;

  /// For a value that is wrong. `cause` continues the sentence that the key starts: "must be even".
  [[noreturn]] void fail(std::string_view key, std::string_view cause) const;
  /// For a value that cotan lacks: throws `ErrorKind::Unsupported`, with the value and any `advice`.
  [[noreturn]] void refuse(std::string_view key, std::string_view advice = {}) const;

  /// Throws `ErrorKind::Unsupported`, naming all keys of this object and those in it that were not read, are not null,
  /// are not known to be harmless (labels, versions, generation defaults), and are not `ignored`. A nested key is
  /// named as "rope_scaling.mscale".
  void require_all_known(std::span<const std::string> ignored) const;

  struct Place;

 private:
  explicit Settings(std::shared_ptr<const Place> place) : place_(std::move(place)) {}
  std::shared_ptr<const Place> place_;
};

}  // namespace cotan::models
