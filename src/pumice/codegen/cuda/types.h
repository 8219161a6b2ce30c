typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32;
typedef unsigned long long u64; typedef float f32; typedef double f64; typedef u16 f16;
template <class T, int N> struct alignas(sizeof(T) * N) Lanes { T at[N]; };
typedef Lanes<u32, 4> Words;
template <class T, class S> INLINE T bits(S x) { union { S from; T to; } u; u.from = x; return u.to; }
