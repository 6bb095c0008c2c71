// The floating-point mode that the folds run in.
#pragma once

#if defined(__x86_64__)
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace collectives {

// torch.set_flush_denormal and XLA's threads flush subnormals, which would change the bits.
class StandardArithmetic {
#if defined(__x86_64__)
  unsigned saved_ = _mm_getcsr();

 public:
  StandardArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~StandardArithmetic() { _mm_setcsr(saved_); }
#else
  std::fenv_t saved_;

 public:
  StandardArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&saved_); }
#endif
};

}  // namespace collectives
