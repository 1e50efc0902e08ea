//! What Linux reports about the processor and memory. Other systems have no such files, and get `None`.

/// Returns the rest of the first line that starts with `prefix`.
fn read_field(path: &str, prefix: &str) -> Option<String> {
    std::fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix(prefix)).map(str::to_owned)
}

fn read_count(path: &str, prefix: &str) -> Option<usize> {
    read_field(path, prefix)?.split_whitespace().next()?.parse().ok()
}

pub fn read_processor_name() -> Option<String> {
    Some(read_field("/proc/cpuinfo", "model name")?.split_once(':')?.1.trim().to_owned())
}

/// Returns the bytes that can be allocated without swapping.
pub fn read_available_byte_count() -> Option<usize> {
    let available = read_count("/proc/meminfo", "MemAvailable:")? * 1024;
    // A container's limit is not in /proc/meminfo. Its page cache can be reclaimed, so only `anon` counts as used.
    let limit = read_count("/sys/fs/cgroup/memory.max", "").unwrap_or(usize::MAX);
    Some(available.min(limit.saturating_sub(read_count("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0))))
}

/// Returns the greatest resident set that this process has had.
pub fn read_peak_resident_byte_count() -> Option<usize> {
    Some(read_count("/proc/self/status", "VmHWM:")? * 1024)
}
