// From version 18 on, Clang mangles one of fmt 9's templates in another way than the g++ that built Debian's copy.
#include <fmt/format.h>

#if defined(__clang__) && FMT_VERSION / 10000 == 9
template void fmt::detail::vformat_to(buffer<char>&, string_view, format_args, locale_ref);
#endif
