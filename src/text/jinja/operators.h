// Python's operators: comparing, arithmetic, iterating and indexing.
#pragma once

#include "text/jinja/budget.h"
#include "text/jinja/value.h"

namespace cotan::text::jinja {

bool equal(const Value& x, const Value& y, Budget& budget);
bool less(const Value& x, const Value& y, Budget& budget);
/// For == != < <= > >=, "in" and "not in".
bool compare(const Value& x, std::string_view sign, const Value& y, Budget& budget);
/// For + - * / // % ** ~.
Value calculate(const Value& x, std::string_view sign, const Value& y, Budget& budget);
/// Of a number, towards zero.
int64_t truncated(const Value& number);

/// What a loop goes over.
Values items_of(const Value& value, Budget& budget);
int64_t length_of(const Value& value);

/// Null if there is no such key.
const Value* find_entry(const Entries& entries, const Value& key, Budget& budget);
void set_entry(Entries& entries, const Value& key, const Value& value, Budget& budget);
/// Keeps the order of equals.
void sort_by_keys(Entries& entries, Budget& budget);

// Both x.name and x[key] fall back on each other, and then are undefined.
Value attribute_of(const Value& x, std::string_view name, Budget& budget);
Value item_of(const Value& x, const Value& key, Budget& budget);
Value slice_of(const Value& x, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace cotan::text::jinja
