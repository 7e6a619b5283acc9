//! Chooses the instruction set when the program runs.

use std::sync::LazyLock;

#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    EarlyAvx512(EarlyAvx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    Portable,
}

/// Proof of AVX-512 F and BW, as on Xeons before Ice Lake. `fearless_simd` has no level for them, so only the products
/// use them, and the rest runs as AVX2.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub struct EarlyAvx512(fearless_simd::Avx2);

impl Isa {
    /// What this CPU runs, best first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            let level = fearless_simd::Level::new();
            all.extend(level.as_avx512().map(Self::Avx512));
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
                all.extend(level.as_avx2().map(EarlyAvx512).map(Self::EarlyAvx512));
            }
            all.extend(level.as_avx2().map(Self::Avx2));
        }
        all.push(Self::Portable);
        all
    }

    /// The best available, unless `DRIFTSCOPE_SIMD` asks for `avx2` or `portable`.
    pub fn current() -> Self {
        static CURRENT: LazyLock<Isa> = LazyLock::new(|| {
            let (all, wanted) = (Isa::available(), std::env::var("DRIFTSCOPE_SIMD").unwrap_or_default());
            all.iter().copied().find(|isa| isa.name() == wanted).unwrap_or(all[0])
        });
        *CURRENT
    }

    /// Proof of AVX2, which every wider set includes.
    #[cfg(target_arch = "x86_64")]
    pub fn avx2(self) -> Option<fearless_simd::Avx2> {
        match self {
            Self::Avx512(simd) => fearless_simd::Simd::level(simd).as_avx2(),
            Self::Avx2(simd) | Self::EarlyAvx512(EarlyAvx512(simd)) => Some(simd),
            Self::Portable => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) | Self::EarlyAvx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable => "portable",
        }
    }
}

/// Runs `work` compiled for the best instruction set. Only what is inlined benefits, so mark it `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    match Isa::current() {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(simd) => fearless_simd::Simd::vectorize(simd, work),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(simd) | Isa::EarlyAvx512(EarlyAvx512(simd)) => fearless_simd::Simd::vectorize(simd, work),
        Isa::Portable => work(),
    }
}

/// Evaluates an expression through [`vectorized`].
#[macro_export]
macro_rules! simd {
    ($work:expr) => {
        $crate::vectorized(
            #[inline(always)]
            || $work,
        )
    };
}
