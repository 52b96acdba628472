//! This gives freed memory back to the system.

/// Gives free memory back to the system, after a scrape or a reload. Those make megabytes of small
/// garbage, which the GNU allocator would otherwise keep for good, and which would be a quarter of
/// an idle gateway's size.
pub fn shrink() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "only the C library can do this")]
    // SAFETY: it takes no pointer, may be called from any thread, and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}
