//! The allocator, which the memory budget relies on.

// It replaces C's allocator too, which librdkafka calls for every record.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// jemalloc's options: give freed memory back within a second, so that the process keeps to its budget.
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 62] = b"background_thread:true,dirty_decay_ms:1000,muzzy_decay_ms:0\0\0\0";
