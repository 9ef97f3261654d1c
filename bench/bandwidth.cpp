// Answers each line of input with the bytes a second that THREADS threads read from memory, so that it can take turns
// with what it is compared to. Its first answer says that it is ready.
#include "bandwidth.h"

#include <iostream>
#include <string>

int main(int count, char** words) {
  const cotan::bench::Bandwidth bandwidth(count > 1 ? std::stoi(words[1]) : 1);
  std::cout << "{}\n" << std::flush;
  for (std::string line; std::getline(std::cin, line);)
    std::cout << "{\"bandwidth\": " << bandwidth.measure() << "}\n" << std::flush;
}
