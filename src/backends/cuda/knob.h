#pragma once
#include <cstdlib>
inline double knob(const char* name, double usual) { const char* text = getenv(name); return text ? atof(text) : usual; }
