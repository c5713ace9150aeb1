//! Runs a loop with the widest vector instructions that pay off on this processor.
#![allow(unsafe_code)]

/// `work` must be `#[inline(always)]` all the way down, so that it is compiled again for each
/// instruction set.
#[inline(always)]
pub(super) fn with_simd(work: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2(work: impl FnOnce()) {
            work();
        }

        // SAFETY: the processor has AVX2, as was just checked.
        unsafe { with_avx2(work) };
        return;
    }

    work();
}
