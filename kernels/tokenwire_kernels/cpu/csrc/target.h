/* BEGIN_TARGET("avx2,fma") lets the functions up to END_TARGET use those instructions. */
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define BEGIN_TARGET(features) PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define BEGIN_ARM_TARGET(for_clang, for_gcc) BEGIN_TARGET(for_clang)
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC target(features))
#define BEGIN_ARM_TARGET(for_clang, for_gcc) BEGIN_TARGET(for_gcc)
#define END_TARGET
#endif
